"""Files: the `formats` of images, the folder of `results` with its `report`, and `staging`."""

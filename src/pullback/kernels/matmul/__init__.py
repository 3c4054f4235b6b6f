"""Matrix products, in a form general enough to serve convolutions too."""

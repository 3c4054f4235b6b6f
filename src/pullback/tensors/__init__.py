"""The tensor, and its ways in and out: NumPy, DLPack and text."""

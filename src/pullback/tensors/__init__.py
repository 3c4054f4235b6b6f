"""The tensor's state, and its ways in and out: NumPy and DLPack."""

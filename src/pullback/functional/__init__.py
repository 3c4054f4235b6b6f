"""The functions that users call. Each reads its arguments as PyTorch would and applies ops."""

"""The CUDA back end: NVRTC, asynchronous launches and pooled memory."""

"""The CPU back end: LLVM in process, explicit vectors and a pool of native threads."""

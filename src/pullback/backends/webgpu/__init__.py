"""The WebGPU back end: WGSL through wgpu, within the limits that every adapter meets."""

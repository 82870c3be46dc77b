"""NVIDIA GPUs, through LLVMGPU."""

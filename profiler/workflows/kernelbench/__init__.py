"""Converting, checking and benchmarking PyTorch kernels in KernelBench's form."""

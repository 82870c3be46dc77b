"""Running kernels in a worker process: references, verification and timing."""

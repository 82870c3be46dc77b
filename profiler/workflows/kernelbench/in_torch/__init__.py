"""The parts that run a kernel's own code. Only child processes import them."""

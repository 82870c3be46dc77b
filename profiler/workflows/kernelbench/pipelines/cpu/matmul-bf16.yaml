description: Data tiling makes scalar code of bf16 on a processor that has no instructions for it.

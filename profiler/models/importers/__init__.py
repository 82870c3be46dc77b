"""From each format of model to MLIR with static shapes. These run in a helper process."""

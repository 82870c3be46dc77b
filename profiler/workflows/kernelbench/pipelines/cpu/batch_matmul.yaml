description: Data tiling packs the operands.
flags: [--iree-opt-data-tiling]

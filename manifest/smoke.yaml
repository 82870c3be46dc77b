description: One small operation of each kind.
operations:
  - {kind: matmul, shape: 256x256x256}
  - {kind: batch_matmul, shape: 4x64x64x64}
  - {kind: matmul_splitk, shape: 32x32x2048, split_k_slices: [2, 4]}

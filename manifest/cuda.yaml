description: The default suite on CUDA.
operations:
  - kind: matmul
    shape: [256x512x128, 2560x2560x2560, 3456x1024x2048]
    dtype: [f16, f32, "f16:f32"]
  - kind: batch_matmul
    shape: 16x512x64x512
    dtype: [f16, f32, "f16:f32"]
  - kind: matmul_splitk
    shape: 128x128x12288
    dtype: [f16, f32, "f16:f32"]
    split_k_slices: [2, 4, 16]

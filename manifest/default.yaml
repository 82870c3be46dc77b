description: All three kinds, small enough to profile in a minute or two.
operations:
  - {kind: matmul, shape: 256x512x128, dtype: [f32, "f16:f32", "i8:i32"]}
  - {kind: matmul, shape: 1024x1024x1024}
  - {kind: matmul, shape: 197x333x771, layout: tn}
  - {kind: batch_matmul, shape: 16x512x64x512}
  - {kind: matmul_splitk, shape: 128x128x12288, split_k_slices: [2, 4, 16]}

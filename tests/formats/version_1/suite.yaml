format_version: 1
operations:
  - {kind: matmul, m: 16, n: 16, k: "16:17:4", dtype: [f32], layout: tt}
  - {kind: conv2d, shape: 1x6x6x4, filter: 8x3x3, padding: 1}

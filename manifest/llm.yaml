description: >
  One layer of a decoder of about a billion parameters (width 2048, feed-forward 8192, 32 heads),
  with weights stored as PyTorch does. Prefill is 256 tokens; decode is one, after 1024.
operations:
  - {name: prefill projections, shape: [256x2048x2048, 256x8192x2048, 256x2048x8192], layout: tn, dtype: "f16:f32"}
  - {name: prefill scores, shape: 32x256x256x64, layout: tn, dtype: "f16:f32"}
  - {name: prefill context, shape: 32x256x64x256, dtype: "f16:f32"}
  - {name: decode projections, shape: [1x2048x2048, 1x8192x2048, 1x2048x8192], layout: tn, dtype: "f16:f32"}
  - {name: decode scores, shape: 32x1x1024x64, layout: tn, dtype: "f16:f32"}
  - {name: decode context, shape: 32x1x64x1024, dtype: "f16:f32"}

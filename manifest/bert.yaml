description: One encoder layer of BERT-base, on 384 tokens.
operations:
  - {name: attention projections, kind: matmul, shape: 384x768x768}
  - {name: feed-forward up, kind: matmul, shape: 384x3072x768}
  - {name: feed-forward down, kind: matmul, shape: 384x768x3072}
  - {name: attention scores, kind: batch_matmul, shape: 12x384x384x64, layout: tn}
  - {name: attention context, kind: batch_matmul, shape: 12x384x64x384}
  - {name: attention weights, kind: softmax, shape: 4608x384}
  - {kind: attention, shape: 1x12x384x384x64, mask: added}
  - {kind: layer_norm, shape: 384x768}
  - {kind: rms_norm, shape: 384x768}
  - {kind: rotary, shape: 4608x64}

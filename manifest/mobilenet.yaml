description: What efficient image models have besides plain convolutions, on one 224x224 image.
operations:
  - {kind: depthwise_conv2d, shape: 1x112x112x96, filter: 3x3, stride: 2, padding: 1}
  - {kind: depthwise_conv2d, shape: 1x28x28x240, filter: 5x5, padding: 2}
  - {kind: depthwise_conv2d, shape: 1x14x14x384, filter: 7x7, padding: 3}
  - {kind: conv2d, shape: 1x28x28x104, filter: 104x3x3, padding: 1, groups: 13}
  - {kind: conv2d_transpose, shape: 1x28x28x128, filter: 64x4x4, stride: 2, padding: 1}
  - {kind: max_pool2d, shape: 1x112x112x64, filter: 3x3, stride: 2, padding: 1}
  - {name: squeeze, kind: avg_pool2d, shape: 1x28x28x240, filter: 28x28}
  - {name: excite, kind: channel_scale, shape: 1x784x240}

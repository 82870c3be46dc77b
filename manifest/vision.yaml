description: Layers of segmentation and super-resolution nets, in two and three dimensions.
operations:
  - {kind: conv3d, shape: 1x16x32x32x32, filter: 32x3x3x3, padding: 1}
  - {kind: depthwise_conv3d, shape: 1x16x32x32x32, filter: 3x3x3, padding: 1}
  - {kind: conv3d_transpose, shape: 1x8x16x16x64, filter: 32x2x2x2, stride: 2}
  - {kind: conv1d_transpose, shape: 1x256x256, filter: 128x16, stride: 8, padding: 4}
  - {kind: max_pool3d, shape: 1x16x32x32x32, filter: 2x2x2, stride: 2}
  - {kind: avg_pool3d, shape: 1x16x32x32x32, filter: 2x2x2, stride: 2}
  - {kind: group_norm, shape: 1x16384x64, groups: 32}
  - {kind: channel_sum, shape: 1x49..1024x256}
  - {kind: channel_max, shape: 1x49..1024x256}
  - {kind: resize, shape: 1x64x64x64, size: 128x128, taps: 2}

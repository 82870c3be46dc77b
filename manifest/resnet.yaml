description: Convolutions of ResNet-18 on one 224x224 image.
operations:
  - {kind: conv2d, shape: 1x224x224x3, filter: 64x7x7, stride: 2, padding: 3}
  - {kind: conv2d, shape: 1x56x56x64, filter: 64x3x3, padding: 1, layout: [nhwc, nchw]}
  - {kind: conv2d, shape: 1x56x56x64, filter: 128x1x1, stride: 2}
  - {kind: conv2d, shape: 1x28x28x128, filter: 256x3x3, stride: 2, padding: 1}
  - {kind: conv2d, shape: 1x7x7x512, filter: 512x3x3, padding: 1}

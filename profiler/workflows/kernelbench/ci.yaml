# What `kernelbench run --ci` runs. Kernels are found by their numbers.
- {kernel: level1/2, input_shapes: [96x160, 160x48], output_shape: 96x48}
- {kernel: level1/3, input_shapes: [2x40x72, 2x72x56], output_shape: 2x40x56}
- {kernel: level1/4, input_shapes: [200x96, 96x1], output_shape: 200x1}
- {kernel: level1/19, input_shapes: [32x300], output_shape: 32x300}
- {kernel: level1/23, input_shapes: [16x250], output_shape: 16x250}
- {kernel: level1/63, input_shapes: [2x8x20x20], init_args: "8, 16, 3", output_shape: 2x16x18x18}

description: What a short visit to a GPU checks and measures before the default CUDA suite.
operations:
  # Each type and layout, with ragged edges and epilogues.
  - matmul_200x136x328_f16t_f16n_f32t_bias_gelu
  - matmul_131x77x259_bf16n_bf16t_bf16t_add_relu
  - batch_matmul_3x144x80x208_i8n_i8t_i32t_bias
  - matmul_136x200x264_tf32n_tf32n_f32t
  - matmul_1..40x264x136_f16_const
  - matmul_72x80x144_i8t_i8n_i32t
  - matmul_3x264x520_f16
  - matmul_4096x4096x4096_f16
  - matmul_4096x4096x4096_bf16t_bf16n_bf16t
  - matmul_1x11008x4096_f16t_f16n_f16t
  - matmul_16x11008x4096_f16t_f16n_f16t
  - matmul_1x11008x4096_f16
  - matmul_1000x4096x4100_f16
  - matmul_8192x8192x8192_bf16_f32

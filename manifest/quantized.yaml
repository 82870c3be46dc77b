# Quantised layers of MiniLM, ResNet-18, MobileNetV2 and a small language model.
operations:
  - quantized_matmul_128x1536x384_ui8_i8_f32_const_bias_gelu
  - quantized_batch_matmul_12x128x128x32_ui8_ui8_f32_zp
  - quantized_conv2d_nhwc_1x56x56x64_64x3x3_s1_p1_ui8_i8_ui8_const_bias
  - quantized_conv1d_nwc_1x1500x80_384x3_s1_p1_i8_i8_i8_const_bias
  - quantized_depthwise_conv2d_nhwc_1x56x56x144_3x3_s1_p1_ui8_i8_ui8_const_bias
  - {kind: block_matmul, shape: [1x1536x576, 128x1536x576], dtype: ["f32:ui4", "i8:ui4"], block: 32}
  - dynamic_quantize_128x384_f32
  - block_quantize_2304x32_f32

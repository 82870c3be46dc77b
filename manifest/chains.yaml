description: Blocks whose layers can be fused, from MobileNetV2 and ConvNeXt-Tiny.
operations:
  - {kind: chain, shape: 1x112x112x32, layers: dw3x3_s1_p1_bias_relu_pw16_bias}
  - {kind: chain, shape: 1x112x112x16, layers: pw96_bias_relu_dw3x3_s2_p1_bias_relu_pw24_bias}
  - {kind: chain, shape: 1x56x56x24, layers: pw144_bias_relu_dw3x3_s1_p1_bias_relu_pw24_bias_add}
  - {kind: chain, shape: 3136x96, layers: pw384_bias_gelu_pw96_bias_add}

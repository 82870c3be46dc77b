description: The encoder of Whisper-tiny, on 30 s of sound.
operations:
  - {kind: conv1d, shape: 1x3000x80, filter: 384x3, padding: 1}
  - {kind: conv1d, shape: 1x3000x384, filter: 384x3, stride: 2, padding: 1}
  - {kind: attention, shape: 1x6x1500x1500x64}
  - {kind: layer_norm, shape: 1500x384}

"""The recipe for depthwise convolutions and pooling, whose vectors run along the channels."""

"""The plan stage: choosing a reading and a config for each part of a model."""

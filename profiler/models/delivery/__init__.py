"""A finished build of a model, its description, and the folder that it is written to."""

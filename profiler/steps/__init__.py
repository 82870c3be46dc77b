"""The steps that commands are made of. Each wires the lower layers together."""

"""Rounding the operands of a float model's products, before it is matched."""

"""Sinks start a register tile's accumulators, and store them when it is done."""

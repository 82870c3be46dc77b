"""Devices: their detection, compiler flags, limits and spaces of configs."""

"""Devices: their detection, compiler flags and limits."""

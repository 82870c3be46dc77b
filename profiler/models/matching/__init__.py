"""Recognising a model's ops as our operations, with a file for each kind."""

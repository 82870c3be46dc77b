"""Importing, annotating and tuning whole models."""

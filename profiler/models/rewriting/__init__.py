"""Changing a model's IR: our pieces in the place of its ops, and what follows from that."""

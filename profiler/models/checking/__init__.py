"""The check stage: each replacement against its ops, and a whole build against its source."""

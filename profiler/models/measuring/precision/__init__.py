"""The precision stage: narrowing a model as far as it is asked, or as its error allows."""

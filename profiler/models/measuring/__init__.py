"""The stages that time a model: the search, the race of whole builds, and their profiles."""

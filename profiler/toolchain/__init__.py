"""Running the compiler, caching what it builds, and reading what it did."""

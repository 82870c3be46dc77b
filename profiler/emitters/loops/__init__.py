"""CPU recipes that spell out their loops and vectors, for what IREE's tiling cannot express."""

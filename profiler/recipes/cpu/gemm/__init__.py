"""The loop nest and the cost model that the CPU's recipes for products share."""

"""The loop nest, packing and cost model that the CPU's recipes for products share."""

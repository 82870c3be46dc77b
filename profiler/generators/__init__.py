"""Operations, from flags or suites, and the configs that are valid for them."""

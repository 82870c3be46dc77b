description: IREE's default.

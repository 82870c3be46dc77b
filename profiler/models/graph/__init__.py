"""What is known of a model in linalg: its sizes, its views, its expressions and its constants."""

"""Processing of whole files: replay, method comparison and training data."""

"""Sequential tests for drift in coverage and in forecast errors."""

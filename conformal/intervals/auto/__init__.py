"""The default interval method, `auto`, and its components."""

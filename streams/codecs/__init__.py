"""Conversion between native JSON messages or timestamps and the schema types."""

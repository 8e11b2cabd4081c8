"""Conversion of third-party message formats to records. It performs no I/O."""

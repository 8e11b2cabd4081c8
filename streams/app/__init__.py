"""Composition roots, which build a running service from its settings."""

"""Readers and writers for files of readings."""

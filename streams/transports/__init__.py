"""Implementations of `runtime.transport.Transport`."""

"""The built-in forecaster."""

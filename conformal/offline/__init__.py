"""Published batch algorithms that take a complete calibration set."""

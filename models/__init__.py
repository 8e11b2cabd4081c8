"""Forecasters and learned encoders."""

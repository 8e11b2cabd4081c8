"""Prediction sets for classifiers."""

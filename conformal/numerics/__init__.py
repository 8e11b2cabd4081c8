"""Numerical building blocks that are independent of any conformal method."""

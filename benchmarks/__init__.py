"""Benchmarks. Each module with a `main` prints its tables; `python -m benchmarks NAME` runs one."""

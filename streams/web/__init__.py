"""The HTTP server of a worker: dashboard API, ingestion, health checks and metrics."""

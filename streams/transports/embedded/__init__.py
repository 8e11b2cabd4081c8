"""The SQLite transport, for a service with no broker."""

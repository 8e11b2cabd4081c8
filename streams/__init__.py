"""The deterministic engine and its thin shells: Faust agents, Kafka, files and the CLI."""

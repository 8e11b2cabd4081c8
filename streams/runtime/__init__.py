"""The processing cycle, the transport interface, and durable partitions."""

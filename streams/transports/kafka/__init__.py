"""The Kafka transport. No other package imports aiokafka."""

"""Settings of the Kafka transport."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, SecretStr, model_validator

from ...checkpoint.settings import TopicName
from ...settings import Settings


class KafkaSettings(Settings):
    """The broker, the topics and the credentials."""

    topic: TopicName | None = None
    """Read this existing Kafka topic, in any --format, instead of PREFIX.readings."""
    broker: str | None = None
    """Kafka's HOST:PORT, or several with commas. Without it the service runs embedded."""
    prefix: TopicName = "driftband"
    """The start of every topic's name, and the consumer group."""
    partitions: Annotated[int, Field(ge=1, le=4096)] = 8
    """For the readings topic, if it has to be created. It bounds the number of busy workers."""
    replicas: Annotated[int, Field(ge=1, le=32)] | None = None
    """For topics that have to be created. By default 3, or as many as there are brokers."""
    session_s: Annotated[float, Field(ge=1, le=1800)] = 10
    """How long a worker may miss heartbeats before the others take its partitions."""
    kafka_tls: bool = False
    """Connect over TLS. Giving a CA or a certificate implies it."""
    kafka_ca: Path | None = None
    """A PEM file of authorities to trust, instead of the system's."""
    kafka_cert: Path | None = None
    """A PEM file with this client's certificate and, unless --kafka-key is given, its key."""
    kafka_key: Path | None = None
    """A PEM file with the certificate's key."""
    kafka_username: str | None = None
    """For SASL."""
    kafka_password: SecretStr | None = None
    """For SASL. Prefer the variable or the file: others on the machine can read flags."""
    kafka_mechanism: Literal["SCRAM-SHA-512", "SCRAM-SHA-256", "PLAIN"] = "SCRAM-SHA-512"
    """For SASL: SCRAM-SHA-512, SCRAM-SHA-256 or PLAIN."""

    @model_validator(mode="after")
    def _check_combinations(self) -> KafkaSettings:
        if (self.kafka_username is None) != (self.kafka_password is None):
            raise ValueError("--kafka-username and --kafka-password go together")
        if self.topic and not self.broker:
            raise ValueError("--topic needs --broker")
        if self.kafka_key and not self.kafka_cert:
            raise ValueError("--kafka-key needs --kafka-cert")
        return self

    def get_topic_name(self, topic: str) -> str:
        """Return the name on the broker of the topic whose short name is `topic`."""
        return self.topic if self.topic and topic == "readings" else f"{self.prefix}.{topic}"

    def get_transactional_id(self, partition_id: int) -> str:
        """Return the transactional id of whichever worker owns `partition_id`."""
        return f"{self.prefix}-{partition_id}"

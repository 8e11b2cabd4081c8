"""Settings of the standard-input and MQTT connectors."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, FilePath, SecretStr, field_validator, model_validator

from ..feeds.formats import FORMAT_PRESETS
from ..feeds.settings import FormatName, apply_format_preset
from ..settings import Settings


class FeedSettings(Settings):
    """Where messages come from, besides Kafka and HTTP. `format` presets some MQTT settings."""

    format: FormatName = None
    stdin: bool = False
    """Read a message per line from standard input, print the intervals, and stop at its end."""
    mqtt: str | None = None
    """An MQTT broker, as mqtt://HOST:PORT, or mqtts:// for TLS."""
    mqtt_topic: tuple[str, ...] = ()
    """Subscribe to this filter; + and # are wildcards. Some formats have a default."""
    mqtt_publish: tuple[Literal["intervals", "adjustments", "alerts", "rejects"], ...] = ()
    """Publish intervals, adjustments, alerts or rejects under PREFIX/OUTPUT/SERIES."""
    mqtt_username: str | None = None
    """The user name for the MQTT broker."""
    mqtt_password: SecretStr | None = None
    """Best given as DRIFTBAND_MQTT_PASSWORD."""
    mqtt_ca: FilePath | None = None
    """Use TLS, and trust these certificates instead of the system's."""
    mqtt_cert: FilePath | None = None
    """Use TLS, with this client certificate."""
    mqtt_key: FilePath | None = None
    """The client certificate's key, if it is in a file of its own."""
    mqtt_client_id: str | None = None
    """Names the persistent session. By default it follows from the topics and where data goes."""
    mqtt_version: Annotated[int, Field(ge=3, le=5)] = 5
    """5, or 3 for MQTT 3.1.1."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        return apply_format_preset(cls, values)

    @field_validator("mqtt")
    @classmethod
    def _validate_url(cls, text: str | None) -> str | None:
        if not text:
            return None
        url = urlsplit(text if "://" in text else f"mqtt://{text}")
        if "@" in text:
            raise ValueError("give credentials as --mqtt-username and DRIFTBAND_MQTT_PASSWORD")
        if url.scheme not in ("mqtt", "mqtts") or not url.hostname or url.port == 0:
            raise ValueError("write it as mqtt://HOST:PORT or mqtts://HOST:PORT")
        if url.path.strip("/"):
            raise ValueError("give the topic as --mqtt-topic")
        return url.geturl()

    @field_validator("mqtt_topic")
    @classmethod
    def _validate_filters(cls, topics: tuple[str, ...]) -> tuple[str, ...]:
        for topic in topics:
            has_partial_wildcard = any(
                len(level) > 1 and {*level} & {*"+#"} for level in topic.split("/")
            )
            if not topic or has_partial_wildcard or "#" in topic[:-1]:
                raise ValueError(f"in '{topic}', + and # must each fill a level, and # be last")
        return topics

    @model_validator(mode="after")
    def _validate_mqtt_options(self) -> Self:
        if self.mqtt and not (self.mqtt_topic or self.mqtt_publish):
            raise ValueError("--mqtt needs --mqtt-topic, such as 'sensors/#', or --mqtt-publish")
        preset = FORMAT_PRESETS.get(self.format or "native", {}).get("mqtt_topic", ())
        if not self.mqtt and (self.mqtt_publish or self.mqtt_topic != preset):
            raise ValueError("--mqtt-topic and --mqtt-publish need a broker, given as --mqtt")
        if self.mqtt_password and not self.mqtt_username:
            raise ValueError("an MQTT password needs --mqtt-username")
        return self

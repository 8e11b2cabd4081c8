"""Creates the topics that are missing, and checks the settings of all."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from ...schema.errors import ConfigurationError
from ...schema.messages import OUTPUT_NAMES
from .aiokafka_internals import capture_connection_errors
from .clients import ClientFactory
from .errors import PermanentKafkaError, enforce_deadline
from .settings import KafkaSettings

CONNECT_TIMEOUT_S = 10
DEFAULT_REPLICAS = 3
_METADATA_POLL_S = 0.02
BACKUP_TOPIC = "before-upgrade"
BACKUP_RETENTION_DAYS = 30
_PER_PARTITION_TOPICS = ("journal", "checkpoints", "forwarded")
_SINGLE_PARTITION_TOPICS = ("series", "board")
_CLEANUP_POLICIES = {
    **dict.fromkeys(("readings", "forwarded"), "delete"),
    **dict.fromkeys(("journal", "checkpoints", *_SINGLE_PARTITION_TOPICS), "compact"),
}
"""Retention would delete the state, and compaction the input that a restore replays."""
_BACKUP_CONFIG = {
    "cleanup.policy": "delete",
    "retention.ms": str(BACKUP_RETENTION_DAYS * 86_400_000),
}
_STATE_TOPIC_TUNING = {
    "segment.bytes": str(16 * 2**20),
    "segment.ms": "600000",
    "delete.retention.ms": "3600000",
}
_MESSAGE_SIZE_CONFIG = {"max.message.bytes": "1048588"}
"""Kafka's default, which fits a checkpoint chunk or a shared value."""
_CHECKED_SETTINGS = ("cleanup.policy", "max.message.bytes", "unclean.leader.election.enable")
_CONFIG_REJECTED = (
    errors.PolicyViolationError,
    errors.InvalidConfigurationError,
    errors.InvalidRequestError,
)

log = logging.getLogger(__name__)


async def prepare_topics(clients: ClientFactory, accept_gaps: bool = False) -> dict[str, int]:
    """Connect `clients`, and return the partition count of each of Driftband's topics."""
    settings = clients.settings
    admin = AIOKafkaAdminClient(**clients.options)
    topics = ("readings", *OUTPUT_NAMES, *_PER_PARTITION_TOPICS, *_SINGLE_PARTITION_TOPICS)
    names = {topic: settings.get_topic_name(topic) for topic in topics}
    if list(names.values()).count(names["readings"]) > 1:
        raise ConfigurationError(f"--topic {settings.topic} is one that Driftband writes to")
    try:
        await _connect_admin_client(admin, settings)
        await clients.metadata.connect()
        async with enforce_deadline():
            sizes = await _get_partition_counts(admin, names)
            if "readings" not in sizes and settings.topic:
                raise ConfigurationError(
                    f"--topic: there is no topic {settings.topic} at {settings.broker}, "
                    "or the Describe ACL for it is missing"
                )
            configs = await _get_configs(admin, [names[topic] for topic in sizes])
            _check_cleanup_policies(settings, configs, accept_gaps)
            if sizes.keys() != names.keys():
                sizes = await _create_missing_topics(admin, settings, names, sizes)
                configs = await _get_configs(admin, list(names.values()))
                _check_cleanup_policies(settings, configs, accept_gaps)
    finally:
        await admin.close()
    if cause := describe_missing_partitions(settings, sizes):
        raise ConfigurationError(cause)
    for topic in _PER_PARTITION_TOPICS:
        if sizes[topic] != sizes["journal"]:
            raise ConfigurationError(
                f"{names[topic]} has {sizes[topic]} partitions, but {names['journal']} has "
                f"{sizes['journal']}; only the input and output topics may gain partitions"
            )
    _log_config_warnings(configs)
    for name, config in configs.items():
        if config and "max.message.bytes" in config:
            clients.batch_limits[name] = int(config["max.message.bytes"])
    return sizes


def describe_missing_partitions(settings: KafkaSettings, sizes: Mapping[str, int]) -> str | None:
    """Return an error message if the input has fewer partitions than the state topics."""
    if sizes["readings"] >= sizes["journal"]:
        return None
    return (
        f"{settings.get_topic_name('readings')} has {sizes['readings']} partitions, but the state "
        f"under --prefix {settings.prefix} is laid out for {sizes['journal']}; add partitions to "
        "the topic, or use another prefix"
    )


async def create_backup_topic(clients: ClientFactory, partition_count: int) -> str:
    """Create `BACKUP_TOPIC` unless it exists, and return its name."""
    names = {BACKUP_TOPIC: clients.settings.get_topic_name(BACKUP_TOPIC)}
    admin = await clients.create_admin_client()
    try:
        async with enforce_deadline():
            if not await _get_partition_counts(admin, names):
                await _create_topics(admin, clients.settings, {BACKUP_TOPIC: partition_count})
    finally:
        clients.discard_client(admin)
    return names[BACKUP_TOPIC]


async def _connect_admin_client(admin: AIOKafkaAdminClient, settings: KafkaSettings) -> None:
    with capture_connection_errors() as reasons:
        try:
            async with enforce_deadline(CONNECT_TIMEOUT_S):
                await admin.start()
        except OSError as error:
            reason = reasons[-1] if reasons else error
            raise ConnectionError(f"cannot reach Kafka at {settings.broker}: {reason}") from error


async def _get_partition_counts(admin: Any, names: Mapping[str, str]) -> dict[str, int]:
    """List all topics, because a request for one by name can make the broker create it."""
    counts = {topic["topic"]: len(topic["partitions"]) for topic in await admin.describe_topics()}
    return {topic: counts[name] for topic, name in names.items() if counts.get(name)}


async def _create_missing_topics(
    admin: Any, settings: KafkaSettings, names: Mapping[str, str], sizes: dict[str, int]
) -> dict[str, int]:
    while missing := [topic for topic in names if topic not in sizes]:
        # These two come first and alone: another worker may be creating them with another size.
        if "readings" in missing:
            requested = {"readings": settings.partitions}
        elif "journal" in missing:
            requested = {"journal": sizes.get("checkpoints", sizes["readings"])}
        else:
            requested = {
                topic: 1 if topic in _SINGLE_PARTITION_TOPICS else sizes["journal"]
                for topic in missing
            }
        await _create_topics(admin, settings, requested)
        sizes = await _get_partition_counts(admin, names)
    return sizes


async def _create_topics(admin: Any, settings: KafkaSettings, sizes: Mapping[str, int]) -> None:
    """Create the topics of `sizes`, and wait until the broker lists them."""
    await asyncio.gather(*(_create_topic(admin, settings, *item) for item in sizes.items()))
    names = {topic: settings.get_topic_name(topic) for topic in sizes}
    while len(await _get_partition_counts(admin, names)) < len(names):
        await asyncio.sleep(_METADATA_POLL_S)


async def _create_topic(admin: Any, settings: KafkaSettings, topic: str, size: int) -> None:
    """Ask for the safest replica count and settings first, then for what the cluster accepts.

    The count of live brokers is no guide: a cluster also places replicas on one that is down.
    """
    name = settings.get_topic_name(topic)
    replicas = settings.replicas or DEFAULT_REPLICAS
    fallback_index = 0
    while True:
        configs = _list_candidate_configs(topic, replicas)
        request = NewTopic(name, size, replicas, topic_configs=configs[fallback_index])
        [(_, code, reason)] = (await admin.create_topics([request])).topic_errors
        error = errors.for_code(code)
        if error is errors.TopicAlreadyExistsError:
            return
        if error is errors.NoError:
            if rejected := sorted(configs[0].keys() - configs[fallback_index].keys()):
                log.warning("The broker accepted %s only without %s.", name, ", ".join(rejected))
            return
        if error is errors.InvalidReplicationFactorError and replicas > 1 and not settings.replicas:
            replicas -= 1
        elif error in _CONFIG_REJECTED and fallback_index + 1 < len(configs):
            fallback_index += 1
        else:
            raise PermanentKafkaError(f"cannot create the topic {name}: {reason or error.__name__}")


def _list_candidate_configs(topic: str, replicas: int) -> list[dict[str, str]]:
    """Return topic settings in order of preference. Managed services reject some of them."""
    policy = _CLEANUP_POLICIES.get(topic)
    required = {"cleanup.policy": policy} if policy else {}
    if topic == BACKUP_TOPIC:
        required = _BACKUP_CONFIG
    replicated = required | ({"min.insync.replicas": "2"} if replicas >= 3 else {})
    durable = replicated | {"unclean.leader.election.enable": "false"}
    tuned = durable | (_STATE_TOPIC_TUNING if policy == "compact" else {})
    if policy == "compact" or topic == BACKUP_TOPIC:
        tuned |= _MESSAGE_SIZE_CONFIG
    if topic in ("forwarded", BACKUP_TOPIC):
        tuned["retention.bytes"] = "-1"
    return [tuned, durable, replicated, required]


async def _get_configs(admin: Any, names: list[str]) -> dict[str, dict[str, str] | None]:
    """Return each topic's `_CHECKED_SETTINGS`, or None if the broker does not disclose them."""
    configs: dict[str, dict[str, str] | None] = {}
    while pending := [name for name in names if name not in configs]:
        keys = dict.fromkeys(_CHECKED_SETTINGS)
        resources = [ConfigResource(ConfigResourceType.TOPIC, name, keys) for name in pending]
        [response] = await admin.describe_configs(resources)
        for code, _, _, name, entries in response.resources:
            if code == errors.UnknownTopicOrPartitionError.errno:
                await asyncio.sleep(_METADATA_POLL_S)  # This broker has yet to learn of it.
            else:
                configs[name] = None if code else {key: value for key, value, *_ in entries}
    return configs


def _check_cleanup_policies(
    settings: KafkaSettings, configs: Mapping[str, dict[str, str] | None], accept_gaps: bool
) -> None:
    for topic, expected in _CLEANUP_POLICIES.items():
        name = settings.get_topic_name(topic)
        is_input = topic == "readings"
        actual = (configs.get(name) or {}).get("cleanup.policy", expected)
        if actual != expected and not (is_input and accept_gaps):
            hint = "; --accept-gaps reads it anyway" if is_input else ""
            raise ConfigurationError(
                f"{name} needs cleanup.policy={expected}, but has {actual}{hint}"
            )


def _log_config_warnings(configs: Mapping[str, dict[str, str] | None]) -> None:
    if unchecked := [name for name, config in configs.items() if config is None]:
        log.warning(
            "Cannot check the cleanup.policy of %s: grant the DescribeConfigs ACL. "
            "A wrong policy loses state.",
            ", ".join(unchecked),
        )
    for name, config in configs.items():
        if config and config.get("unclean.leader.election.enable") == "true":
            log.warning(
                "%s has unclean.leader.election.enable=true, so it can lose committed records.",
                name,
            )

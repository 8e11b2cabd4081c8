"""Sorts aiokafka's errors into transient and permanent ones.

Its calls can retry indefinitely and its errors are loosely typed, so callers wrap them in
`enforce_deadline`. What comes out is one of `TRANSIENT_ERRORS`, after which the outcome is unknown
and the caller retries, or a `PermanentKafkaError`, which stops the worker.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiokafka import errors

from .aiokafka_internals import InvalidRecordError

DEADLINE_S = 30
TRANSIENT_ERRORS = (ConnectionError, TimeoutError)

_ACL_HINT = "; docs/operations.md lists the ACLs that a worker needs"
_PERMANENT_CAUSES: dict[type[BaseException], str] = {
    errors.MessageSizeTooLargeError: "a record is larger than the topic's max.message.bytes",
    errors.RecordListTooLargeError: "a record is larger than the topic's segment.bytes",
    errors.InvalidTimestampError: (
        "this machine's clock is outside the topic's message.timestamp.before.max.ms or "
        "message.timestamp.after.max.ms"
    ),
    InvalidRecordError: (
        "the broker rejects the record as invalid; check the topic's cleanup.policy and any "
        "schema validation"
    ),
    errors.InvalidSessionTimeoutError: (
        "--session-s is outside the broker's group.min.session.timeout.ms (6000 by default) to "
        "group.max.session.timeout.ms"
    ),
    errors.InvalidTransactionTimeout: "the broker's transaction.max.timeout.ms is below 60000",
    errors.InconsistentGroupProtocolError: (
        "another application uses the consumer group that --prefix names"
    ),
    errors.UnsupportedCodecError: "the input's compression.type is not supported",
    errors.UnsupportedVersionError: "the broker does not support a required request",
    errors.TopicAuthorizationFailedError: "access to a topic is denied" + _ACL_HINT,
    errors.GroupAuthorizationFailedError: "access to the consumer group is denied" + _ACL_HINT,
    errors.TransactionalIdAuthorizationFailed: "a transactional id is denied" + _ACL_HINT,
    errors.ClusterAuthorizationFailedError: "access to the cluster is denied" + _ACL_HINT,
}


class PermanentKafkaError(OSError):
    """A failure that retrying cannot fix. The message names what has to change."""


def describe_permanent_error(error: BaseException | None) -> str | None:
    """Return what has to change if `error`, or an error that it wraps, is permanent."""
    while error is not None:
        if cause := _PERMANENT_CAUSES.get(type(error)):
            return f"{cause} ({error!r})"
        error = error.__cause__
    return None


@asynccontextmanager
async def enforce_deadline(seconds: float = DEADLINE_S) -> AsyncIterator[None]:
    """Limit the block to `seconds`, and translate the errors that aiokafka raises in it."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise TimeoutError(f"Kafka did not answer within {seconds:g} s") from None
    # A fenced producer raises AssertionError or IllegalOperation.
    except (errors.KafkaError, AssertionError, errors.IllegalOperation) as error:
        if cause := describe_permanent_error(error):
            raise PermanentKafkaError(f"Kafka: {cause}") from error
        raise ConnectionError(f"Kafka: {error!r}") from error

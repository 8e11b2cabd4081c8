"""Paths into a message: `a.b.0` in its document, `$key`, or levels of its `$topic`."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from ..schema.errors import ConfigurationError
from ..schema.messages import Message
from .formats import load_json

type PathGetter = Callable[[Any, Message], Any]
"""Returns the value at a path, given a document and its message, or None if it is absent."""

_TOPIC = re.compile(r"\$topic(?:\.(?:(-?\d+)|(-?\d+)?:(-?\d+)?))?")


def compile_path(path: str) -> PathGetter:
    """Return the getter for `path`.

    Parameters
    ----------
    path : str
        Dotted keys and array indices, `$key`, `$topic` with an optional level or range of levels,
        or the empty string for the whole document.

    Raises
    ------
    ConfigurationError
        If a path that starts with `$key` or `$topic` is malformed.
    """
    if path == "$key":
        return get_message_key
    if path.startswith(("$topic", "$key")):
        return _compile_topic_path(path)
    if not path:
        return get_document
    if "." not in path and not path.isdecimal():
        return lambda node, message: node.get(path) if type(node) is dict else None
    segments = path.split(".")

    def get_nested(node: Any, message: Message) -> Any:
        for segment in segments:
            if type(node) is dict:
                node = node.get(segment)
            elif type(node) is list and segment.isdecimal() and int(segment) < len(node):
                node = node[int(segment)]
            else:
                return None
        return node

    if len(segments) != 2 or any(segment.isdecimal() for segment in segments):
        return get_nested
    parent, child = segments

    def get_child(node: Any, message: Message) -> Any:
        if type(node) is dict and type(node := node.get(parent)) is dict:
            return node.get(child)
        return None

    return get_child


def create_first_getter(paths: Sequence[str]) -> PathGetter:
    """Return a getter for the first of `paths` that is present."""
    getters = [compile_path(path) for path in paths]

    def get_first(document: Any, message: Message) -> Any:
        for getter in getters:
            if (value := getter(document, message)) is not None:
                return value
        return None

    def get_first_key(document: Any, message: Message) -> Any:
        if type(document) is dict:
            for key in paths:
                if key in document and (value := document[key]) is not None:
                    return value
        return None

    if len(getters) == 1:
        return getters[0]
    return get_first_key if all(map(str.isidentifier, paths)) else get_first


def get_document(document: Any, message: Message) -> Any:
    """Return `document`. This is the getter for the empty path."""
    return document


def get_message_key(document: Any, message: Message) -> Any:
    """Return the key of `message`, parsed if it is a JSON object or string, or None."""
    key = message.key
    if key and key.startswith((b"{", b'"')):
        return load_json(key)
    return key.decode(errors="backslashreplace") if key else None


def format_as_text(node: Any) -> str:
    """Format `node` as part of a name. An object gives its scalar `key=value` pairs, sorted."""
    if type(node) is str:
        return node
    if type(node) is dict:
        text = ""
        for key in sorted(node):
            if (value_type := type(value := node[key])) is not dict and value_type is not list:
                text += f",{key}={value}"
        return text[1:]
    return "" if node is None or type(node) is list else str(node)


def _compile_topic_path(path: str) -> PathGetter:
    if not (match := _TOPIC.fullmatch(path)):
        raise ConfigurationError(
            f"invalid path {path}: expected a form like $key, $topic, $topic.1, $topic.-1 "
            "or $topic.1:3"
        )
    index, start, stop = (None if part is None else int(part) for part in match.groups())
    levels = slice(start, stop) if index is None else slice(index, index + 1 or None)
    return lambda document, message: "/".join(message.topic.split("/")[levels])

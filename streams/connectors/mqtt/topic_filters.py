"""MQTT topic filters: matching, and removing overlaps, for which a broker may deliver twice."""

import re
from collections.abc import Iterator, Sequence
from itertools import combinations, product

MAX_ENUMERATED_LEVELS = 6
"""Derived: a topic of this depth is matched by 191 filters, and each level doubles that."""

_SHARE_PREFIX = re.compile(r"(\$share/[^/]+/|\$queue/)?(.*)", re.DOTALL)


def compile_filters(filters: Sequence[str]) -> re.Pattern[str]:
    """Return a pattern that fully matches the topics which any of `filters` delivers."""
    patterns = []
    for topic_filter in filters:
        levels = _split_filter(topic_filter)[1]
        pattern = r"(?!\$)" if levels[0] in ("+", "#") else ""
        pattern += "/".join(
            "[^/]*" if level == "+" else re.escape(level) for level in levels if level != "#"
        )
        if levels[-1] == "#":
            pattern += ".*" if len(levels) == 1 else "(?:/.*)?"
        patterns.append(pattern)
    return re.compile("|".join(patterns), re.DOTALL)


def merge_overlapping_filters(filters: Sequence[str]) -> list[str]:
    """Return disjoint filters that cover `filters`. Two that overlap become one wider filter."""
    merged = list(dict.fromkeys(filters))
    while True:
        for first, second in combinations(merged, 2):
            if covering := _find_covering_filter(first, second):
                others = [other for other in merged if other not in (first, second, covering)]
                merged = [*others, covering]
                break
        else:
            return merged


def enumerate_matching_filters(topic: str) -> Iterator[str]:
    """Yield the filters that match `topic` and have at most `MAX_ENUMERATED_LEVELS` before `#`."""
    levels = topic.split("/")
    for length in range(min(len(levels), MAX_ENUMERATED_LEVELS) + 1):
        for prefix in product(*((level, "+") for level in levels[:length])):
            yield "/".join((*prefix, "#"))
            if length == len(levels):
                yield "/".join(prefix)


def _split_filter(topic_filter: str) -> tuple[str, list[str]]:
    """Return the shared-subscription prefix, or "", and the levels."""
    [(prefix, path)] = _SHARE_PREFIX.findall(topic_filter)[:1]
    return prefix, path.split("/")


def _find_covering_filter(first: str, second: str) -> str | None:
    """Return a filter that covers both, or None if no topic matches both."""
    (prefix, left), (other_prefix, right) = _split_filter(first), _split_filter(second)
    # A leading wildcard does not match a topic that starts with "$".
    if prefix != other_prefix or left[0].startswith("$") != right[0].startswith("$"):
        return None
    levels = []
    for index in range(max(len(left), len(right))):
        pair = {*left[index : index + 1], *right[index : index + 1]}
        if "#" in pair:
            return prefix + "/".join([*levels, "#"])
        if index >= min(len(left), len(right)) or (len(pair) == 2 and "+" not in pair):
            return None
        levels.append(left[index] if len(pair) == 1 else "+")
    return prefix + "/".join(levels)

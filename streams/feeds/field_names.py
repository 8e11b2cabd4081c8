"""Classification of message fields by their names."""

import functools
import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_IDENTIFIER_WORD = re.compile(
    r"(?:dev|device|sensor|node|station|chip|client|meter|gateway|msg|message|cell|g?u|uu)?ids?"
    r"|[a-z]*(?:version|firmware|serial|serialno|serialnumber|address|addr|eui|code|name)"
    r"|ver|fw|hw|sw|hardware|software|rev|revision|build|release|protocol|sn|mac|imei|imsi|iccid"
    r"|ean|model|type|zip|phone|key|token|hash|crc|checksum|hex|payload|pin"
    r"|time|timestamp|ts|date|epoch"
)
_METADATA_OBJECTS = frozenset(("tags", "labels", "version", "firmware"))
_ENTITY_WORDS = frozenset(
    [
        "device",
        "dev",
        "sensor",
        "node",
        "station",
        "gateway",
        "site",
        "room",
        "floor",
        "zone",
        "line",
        "unit",
        "port",
        "channel",
        "ch",
        "slot",
        "meter",
        "machine",
        "asset",
        "host",
        "mode",
        "status",
    ]
)
_NUMBER_WORDS = frozenset(("number", "num", "no", "nr"))


def split_words(name: str) -> list[str]:
    """Return the lowercase words of a snake_case, camelCase or dotted `name`, without digits."""
    return [word.lower() for word in _WORD.findall(name)]


@functools.lru_cache(maxsize=4096)
def is_identifier_field(field: str, is_integer: bool) -> bool:
    """Return whether a quoted number in `field` identifies something instead of measuring it.

    Parameters
    ----------
    field : str
        The dotted path. Its last word decides: `sensor_id` is an identifier, `id_fan_rpm` is not.
    is_integer : bool
        Whether the text has only digits. `"room": "101"` is an identifier, and `"room": "21.5"`
        and `"sensor2": "21"` are readings.
    """
    if not (words := split_words(field)):
        return False
    if _IDENTIFIER_WORD.fullmatch(words[-1]) or _METADATA_OBJECTS & {*field.split(".")[:-1]}:
        return True
    is_entity = words[-1] in _ENTITY_WORDS and not field[-1].isdigit()
    return is_integer and (is_entity or words[-1] in _NUMBER_WORDS)

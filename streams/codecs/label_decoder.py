"""Decodes records that have a classifier's probabilities or a true label instead of a value."""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..schema.records import ClassificationRecord

_decode_record = msgspec.json.Decoder(ClassificationRecord).decode


def decode_classifications(
    payloads: Sequence[bytes | None],
    message_indices: NDArray[np.int64],
    candidate_mask: NDArray[np.bool_],
) -> dict[int, ClassificationRecord | str]:
    """Return `Records.classifications` for the rows where `candidate_mask` is True.

    These payloads are decoded a second time, so that ordinary readings cost nothing extra and may
    use the same field names for other purposes.

    Parameters
    ----------
    payloads : sequence of bytes or None
        The messages of the batch.
    message_indices : ndarray
        Per record, its index in `payloads`.
    candidate_mask : ndarray of bool
        Per record, whether it has neither a value nor a forecast.
    """
    classifications: dict[int, ClassificationRecord | str] = {}
    for row in np.flatnonzero(candidate_mask).tolist():
        try:
            record = _decode_record(payloads[message_indices[row]] or b"")
        except ValueError as error:
            classifications[row] = str(error)
            continue
        if isinstance(record.label, int):  # Match the spelling of the keys of `probabilities`.
            record.label = str(record.label).lower()
        if record.probabilities is not None or record.label is not None:
            classifications[row] = record
    return classifications

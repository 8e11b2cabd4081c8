"""Edits to the fields of structured arrays. A field path is dotted, as in `clock.count`."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

type Arrays = dict[str, NDArray[Any]]


def list_fields(array: NDArray[Any], prefix: str = "") -> dict[str, str]:
    """Return the scalar type and per-row shape of each leaf field of `array`, by path."""
    if array.dtype.names is None:
        return {prefix.removesuffix("."): f"{array.dtype.name}{list(array.shape[1:]) or ''}"}
    fields: dict[str, str] = {}
    for name in array.dtype.names:
        fields |= list_fields(array[name], f"{prefix}{name}.")
    return fields


def get_field(array: NDArray[Any], path: str) -> NDArray[Any]:
    """Return a writable view of the field of `array` at `path`."""
    return functools.reduce(lambda parent, name: parent[name], path.split("."), array)


def copy_fields(source: NDArray[Any], target: NDArray[Any]) -> None:
    """Copy, by path, each leaf field that `source` and `target` both have."""
    for path in list_fields(source).keys() & list_fields(target).keys():
        get_field(target, path)[...] = get_field(source, path)


def change_fields(array: NDArray[Any], changes: Mapping[str, DTypeLike | None]) -> NDArray[Any]:
    """Return a copy of `array` with fields added or removed.

    Parameters
    ----------
    array : ndarray
        A structured array.
    changes : mapping of str to dtype or None
        By path: the dtype of a new field, which is filled with zeros, or None to remove one.
    """
    dtype = array.dtype
    for path, field_dtype in changes.items():
        dtype = _replace_field(dtype, path.split("."), field_dtype)
    changed = np.zeros(array.shape, dtype)
    copy_fields(array, changed)
    return changed


def rename_fields(array: NDArray[Any], new_names: Mapping[str, str]) -> NDArray[Any]:
    """Return a view of `array` whose fields are renamed. `new_names` is keyed by old path."""
    return array.view(_rename_dtype(array.dtype, new_names, ""))


def _replace_field(dtype: np.dtype, path: list[str], field_dtype: DTypeLike | None) -> np.dtype:
    name, *inner_path = path
    fields: dict[str, Any] = {name: dtype.base[name] for name in dtype.base.names or ()}
    if inner_path:
        fields[name] = _replace_field(fields[name], inner_path, field_dtype)
    elif field_dtype is None:
        del fields[name]
    else:
        fields[name] = field_dtype
    return np.dtype((np.dtype(list(fields.items()), align=True), dtype.shape))


def _rename_dtype(dtype: np.dtype, new_names: Mapping[str, str], prefix: str) -> np.dtype:
    fields: Any = dtype.base.fields
    if fields is None:
        return dtype
    renamed = np.dtype(
        {
            "names": [new_names.get(prefix + name, name) for name in fields],
            "formats": [
                _rename_dtype(field[0], new_names, f"{prefix}{name}.")
                for name, field in fields.items()
            ],
            "offsets": [field[1] for field in fields.values()],
            "itemsize": dtype.base.itemsize,
        }
    )
    return np.dtype((renamed, dtype.shape))

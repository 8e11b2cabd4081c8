"""Declares a kernel record once, as an annotated class, and derives its NumPy dtype from that.

Numba ignores annotations, so the classes cost nothing at run time and are never instantiated.
They let a type checker, and a reader, see which fields a kernel's parameter has.

>>> from driftband.conformal.jit import Array
>>> class Window(Struct):
...     count: Int32
...     values: Annotated[Array, "f4", 3]
>>> create_dtype(Window).names, create_dtype(Window).itemsize
(('count', 'values'), 16)
"""

from collections.abc import Iterator
from typing import Annotated, Any, Protocol, get_args, get_origin, get_type_hints

import numpy as np

from .rows import record

Int8 = Annotated[int, "i1"]
UInt8 = Annotated[int, "u1"]
Int16 = Annotated[int, "i2"]
Int32 = Annotated[int, "i4"]
UInt32 = Annotated[int, "u4"]
Float32 = Annotated[float, "f4"]


class Struct:
    """One row of a structured array. Kernels receive it by reference, and modify it in place.

    A field is annotated as `bool`, `int` or `float` (both 64 bits), a sized alias such as `Int32`,
    another `Struct`, or `Annotated[Array, ELEMENT, SHAPE]`, where ELEMENT is a dtype or a `Struct`.
    """


class StructArray[Row](Protocol):
    """A structured array of any dimension inside a kernel, indexed down to one `Row`."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        ...

    def __len__(self) -> int: ...
    def __getitem__(self, index: Any, /) -> Row: ...
    def __iter__(self) -> Iterator[Row]: ...


def create_dtype(struct: type[Struct], **field_dtypes: Any) -> np.dtype[np.void]:
    """Return the aligned structured dtype of `struct`, with its fields in declaration order.

    Parameters
    ----------
    struct : type
        A subclass of `Struct`.
    **field_dtypes
        As for `record`: the dtypes of fields whose size is known only at run time.
    """
    hints = get_type_hints(struct, include_extras=True)
    return record(
        **{
            name: field_dtypes[name] if name in field_dtypes else _resolve_dtype(hint)
            for name, hint in hints.items()
        }
    )


def _resolve_dtype(hint: Any) -> Any:
    if get_origin(hint) is Annotated:
        _, element, *shape = get_args(hint)
        return (_resolve_dtype(element), *shape) if shape else _resolve_dtype(element)
    is_struct = isinstance(hint, type) and issubclass(hint, Struct)
    return create_dtype(hint) if is_struct else np.dtype(hint)

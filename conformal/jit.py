"""How kernels are compiled and cached."""

import ast
import functools
import hashlib
import logging
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, cast

import numba
import platformdirs
from numba.core import caching, config, event

type Array = Any
"""A NumPy array of numbers inside a kernel. Numba's indexing is wider than NumPy's type stubs."""

_numba_config: Any = config
_SOURCE_ROOT = Path(__file__).parents[1]
_PACKAGE_PREFIX = "driftband."


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` with Numba on first use, and cache it on disk if that is writable.

    There is no fastmath: infinite bounds are valid results, and sums must round identically on
    every CPU.

    Parameters
    ----------
    function : callable
        A module-level function in Numba's nopython subset.
    """
    previous_locators = _numba_config.CACHE_LOCATOR_CLASSES
    _numba_config.CACHE_LOCATOR_CLASSES = f"{__name__}.{_FingerprintLocator.__name__}"
    try:
        decorate = numba.njit(cache=_is_cache_writable(), nogil=True, error_model="numpy")
        return cast(Function, decorate(function))
    finally:
        _numba_config.CACHE_LOCATOR_CLASSES = previous_locators


def allocation_free_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` as a `kernel` that allocates no arrays and counts no references.

    Reference counting costs two atomic operations per array argument at each call. That
    dominates a small kernel that takes a tuple of arrays.
    """
    dispatcher = kernel(function)
    cast(Any, dispatcher).targetoptions["_nrt"] = False
    return dispatcher


class _FingerprintLocator(caching.UserWideCacheLocator):
    """Names a kernel's cache directory after all the source files that it can reach.

    Numba's own locators detect edits to a function's own file only, so an edited callee or
    constant in another file would keep running as old machine code.
    """

    def __init__(self, py_func: Any, py_file: str) -> None:
        super().__init__(py_func, py_file)
        self._fingerprint = compute_fingerprint(py_func.__module__, Path(py_file))

    def get_cache_path(self) -> str:
        return str(_get_cache_directory() / self._fingerprint)


def _get_cache_directory() -> Path:
    return Path(_numba_config.CACHE_DIR or platformdirs.user_cache_path("driftband") / "kernels")


@functools.cache
def _is_cache_writable() -> bool:
    try:
        _get_cache_directory().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=_get_cache_directory()).close()
    except OSError:
        return False
    return True


@functools.cache
def compute_fingerprint(module_name: str, path: Path, source_root: Path = _SOURCE_ROOT) -> str:
    """Hash the source of a module and of all Driftband modules that it imports, transitively.

    Parameters
    ----------
    module_name : str
        The module's absolute name.
    path : Path
        Its source file.
    source_root : Path
        The directory that holds Driftband's top-level packages.
    """
    reached_paths, unvisited_modules = {module_name: path}, [module_name]
    while unvisited_modules:
        name = unvisited_modules.pop()
        for imported_name, imported_path in _find_imports(name, reached_paths[name], source_root):
            if imported_name not in reached_paths:
                reached_paths[imported_name] = imported_path
                unvisited_modules.append(imported_name)
    digest = hashlib.sha256()
    for name in sorted(reached_paths):
        digest.update(name.encode() + reached_paths[name].read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def _find_imports(module_name: str, path: Path, source_root: Path) -> list[tuple[str, Path]]:
    """Return the name and file of each Driftband module that `path` imports at its top level."""
    package = module_name if path.stem == "__init__" else module_name.rpartition(".")[0]
    return [
        (name, candidate)
        for name in _parse_imported_names(path, package)
        if name.startswith(_PACKAGE_PREFIX)
        for stem in [source_root.joinpath(*name.split(".")[1:])]
        for candidate in (stem.with_suffix(".py"), stem / "__init__.py")
        if candidate.is_file()
    ]


def _parse_imported_names(path: Path, package: str) -> Iterator[str]:
    """Yield absolute names. `from a import b` yields both `a` and `a.b`, which may be a module."""
    for statement in ast.parse(path.read_bytes()).body:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            parent = resolve_name("." * statement.level + (statement.module or ""), package)
            yield parent
            yield from (f"{parent}.{alias.name}" for alias in statement.names)


def log_first_compilation(log: logging.Logger) -> None:
    """Write one line to `log` when the first kernel that is not in the cache is compiled."""

    class CompileListener(event.Listener):
        has_logged = False

        def on_start(self, event: event.Event) -> None:
            if not self.has_logged:
                log.info("Compiling kernels for this machine; later starts will reuse them.")
            self.has_logged = True

        def on_end(self, event: event.Event) -> None:
            pass

    event.register("numba:compile", CompileListener())

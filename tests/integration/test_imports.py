"""The allowed import directions between packages, checked on the parsed source."""

import ast
from importlib.util import resolve_name

import pytest
from support import REPOSITORY_ROOT

LAYERS = ("conformal", "models", "streams")
"""A module may import any module of an earlier layer, and none of a later one."""

BASE_MODULES = {
    "conformal": {"jit", "limits", "metrics", "rows", "typed_records"},
    "streams": {"memory_limit", "settings", "skip_counters", "tls"},
}
"""These may be imported from anywhere in their layer, and import no other part of it."""

ALLOWED_IMPORTS = {
    "conformal": {
        "numerics": set(),
        "intervals": {"numerics"},
        "label_sets": {"numerics"},
        "offline": {"numerics"},
        "drift": {"numerics"},
        "presets": {"intervals"},
        "calibrator": {"intervals", "presets"},
        "__init__": {"calibrator", "label_sets", "offline"},
    },
    "streams": {
        "schema": set(),
        "codecs": {"schema"},
        "engine": {"schema"},
        "feeds": {"schema", "codecs"},
        "files": {"schema", "codecs"},
        "checkpoint": {"schema", "engine", "feeds.settings"},
        "dashboard": {"schema", "engine"},
        "runtime": {"schema", "codecs", "feeds", "engine", "checkpoint"},
        "transports": {"schema", "codecs", "checkpoint", "runtime", "feeds.decoder"},
        "connectors": {"schema", "codecs", "feeds", "engine", "runtime"},
        "web": {
            "schema",
            "codecs",
            "engine.settings",
            "feeds.settings",
            "runtime",
            "dashboard",
            "connectors",
        },
        "offline": {"schema", "engine", "files", "checkpoint", "dashboard"},
        "app": {
            "schema",
            "codecs",
            "engine",
            "feeds.settings",
            "checkpoint.settings",
            "dashboard",
            "runtime",
            "transports",
            "connectors",
            "web",
        },
        "cli": {"schema", "app", "offline", "files", "engine"},
    },
}
"""By layer and importing package, the other packages or modules of that layer it may import."""

LIBRARY_OWNERS = {
    "faust": "streams.runtime.faust_app",
    "aiokafka": "streams.transports.kafka",
    "paho": "streams.connectors.mqtt",
}
MAX_LOOSE_MODULES = 8


def parse_imports(source, package):
    """Yield the absolute name of all that `source` imports, also inside functions."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{parent}.{alias.name}" for alias in node.names)


def is_within(name, parent):
    return f"{name}.".startswith(f"{parent}.")


def is_allowed(importer, imported):
    """Both names are relative to `driftband`."""
    layer, package, *_ = importer.split(".")
    imported_layer, _, imported_path = imported.partition(".")
    if imported_layer != layer:
        return LAYERS.index(imported_layer) < LAYERS.index(layer)
    if layer not in ALLOWED_IMPORTS:
        return True
    allowed = {package} | BASE_MODULES[layer] | ALLOWED_IMPORTS[layer].get(package, set())
    return any(is_within(imported_path, parent) for parent in allowed)


@pytest.fixture(scope="module")
def imports():
    """Pairs of an importing module, relative to `driftband`, and an absolute imported name."""
    pairs = set()
    for layer in LAYERS:
        for path in (REPOSITORY_ROOT / layer).rglob("*.py"):
            parts = path.relative_to(REPOSITORY_ROOT).with_suffix("").parts
            package = ".".join(("driftband", *parts[:-1]))
            pairs.update((".".join(parts), n) for n in parse_imports(path.read_bytes(), package))
    return pairs


def test_packages_import_only_in_allowed_directions(imports):
    violations = {
        (importer, name.removeprefix("driftband.").rpartition(".")[0])
        for importer, name in imports
        if is_within(name, "driftband") and not is_allowed(importer, name.partition(".")[2])
    }
    assert violations == set()


@pytest.mark.parametrize(
    "source",
    [
        "from ..runtime.service import Service",
        "from .. import runtime",
        "import driftband.streams.runtime.service",
        "def load():\n    from ..runtime import service",
    ],
)
def test_every_form_of_a_forbidden_import_is_detected(source):
    [name] = parse_imports(source, "driftband.streams.engine")
    assert not is_allowed("streams.engine.core", name.removeprefix("driftband."))
    assert is_allowed("streams.app.serve", name.removeprefix("driftband."))


@pytest.mark.parametrize(("library", "owner"), LIBRARY_OWNERS.items())
def test_library_is_imported_only_by_its_owner(imports, library, owner):
    importers = {importer for importer, name in imports if is_within(name, library)}
    assert importers
    assert {importer for importer in importers if not is_within(importer, owner)} == set()


def test_streams_has_few_loose_modules():
    assert len(list((REPOSITORY_ROOT / "streams").glob("*.py"))) <= MAX_LOOSE_MODULES

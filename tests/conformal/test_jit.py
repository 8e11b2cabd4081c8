import os
import subprocess
import sys

import pytest

from driftband.conformal.jit import compute_fingerprint


@pytest.mark.parametrize(
    "statement",
    [
        "from .numerics.callee import f",
        "from .numerics import callee",
        "from .numerics import f",
        "from . import numerics",
        "from driftband.conformal.numerics.callee import f",
        "import driftband.conformal.numerics.callee",
    ],
)
def test_fingerprint_changes_when_an_imported_module_changes(tmp_path, statement):
    fingerprints = []
    for index, callee_source in enumerate(["f = 1", "f = 1", "f = 2"]):
        package = tmp_path / str(index) / "conformal"
        (package / "numerics").mkdir(parents=True)
        (package / "caller.py").write_text(statement)
        (package / "numerics/__init__.py").write_text("from .callee import f")
        (package / "numerics/callee.py").write_text(callee_source)
        fingerprints.append(
            compute_fingerprint("driftband.conformal.caller", package / "caller.py", package.parent)
        )
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_kernels_run_when_no_cache_directory_is_writable(tmp_path):
    # A path below a regular file cannot be created, even by root.
    (tmp_path / "file").touch()
    unwritable = str(tmp_path / "file" / "cache")
    script = tmp_path / "program.py"
    (tmp_path / "__pycache__").touch()
    script.write_text(
        "from driftband.conformal.jit import kernel\n"
        "@kernel\n"
        "def add_one(number): return number + 1\n"
        "print(add_one(1))\n"
    )
    environment = os.environ | dict.fromkeys(("HOME", "XDG_CACHE_HOME"), unwritable)
    environment.pop("NUMBA_CACHE_DIR", None)
    output = subprocess.check_output([sys.executable, script], env=environment, text=True)
    assert output == "2\n"

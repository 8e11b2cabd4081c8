"""The generated page docs/settings.md."""

from settings_reference import REFERENCE_PATH, build_reference

from driftband.streams.cli import COMMANDS
from driftband.streams.cli.options import format_flag, get_command_models


def test_settings_reference_is_current():
    stored = REFERENCE_PATH.read_text(encoding="utf-8")
    assert stored == build_reference(), "run `python tools/settings_reference.py`"


def test_every_setting_of_every_command_is_described():
    models = get_command_models()
    reference = build_reference()
    assert {command.split()[0] for command in models} == set(COMMANDS)
    for model in models.values():
        for name, field in model.get_flat_fields().items():
            assert field.description, name
            assert f"| `{format_flag(name)}`" in reference

"""How flags, variables and configuration keys become settings, in process."""

import gc
import logging

import click
import pytest
from click.testing import CliRunner

from driftband.streams.cli import main
from driftband.streams.cli import serve as serve_command


@pytest.fixture
def invoke_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gc, "set_threshold", lambda *_: None)
    (tmp_path / "in.csv").write_text("time,value\n2025-01-01,1\n2025-01-02,2\n")
    return lambda *arguments, **variables: CliRunner().invoke(main, arguments, env=variables)


@pytest.fixture
def served_settings(monkeypatch):
    """Collects the settings that `driftband serve` would run with."""
    collected = []

    async def collect_settings(settings):
        collected.append(settings)

    monkeypatch.setattr(serve_command, "run_until_signal", collect_settings)
    return collected


def iterate_commands(group, path=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from iterate_commands(command, (*path, name))
        else:
            yield (*path, name), command


def test_every_single_valued_option_of_every_command_is_an_error_when_repeated(invoke_cli):
    checked = set()
    for path, command in iterate_commands(main):
        for option in command.params:
            if isinstance(option, click.Option) and not option.multiple:
                first, last = option.opts[0], (option.opts + option.secondary_opts)[-1]
                arguments = (first, last) if option.is_flag else (first, "1", f"{last}=2")
                # `--help` keeps the command from running if the repetition is accepted.
                result = invoke_cli(*path, *arguments, "--help")
                assert result.exit_code == 2, (path, arguments)
                assert last in result.stderr and "only once" in result.stderr
                checked.add((path[-1], last))
    assert checked >= {("serve", "--topic"), ("hopcpt", "--output"), ("replay", "--config")}


def test_a_repeatable_option_keeps_every_value(invoke_cli, served_settings):
    assert invoke_cli("serve", "--alpha", "0.2", "--alpha", "0.01").exit_code == 0
    assert served_settings[0].engine.alpha == (0.01, 0.2)


def test_two_spellings_of_a_key_are_an_error(invoke_cli, tmp_path):
    (tmp_path / "d.toml").write_text("max-series = 5\nmax_series = 6")
    result = invoke_cli("replay", "in.csv", "--config", "d.toml")
    assert "max-series in d.toml is given again as max_series" in result.stderr


@pytest.mark.parametrize("link", ["tcp://127.0.0.1:8642", "udp://[::1]:80"])
def test_a_kubernetes_service_link_is_not_a_port(invoke_cli, served_settings, tmp_path, link):
    (tmp_path / "d.toml").write_text("port = 9000")
    for arguments in ((), ("--config", "d.toml"), ("--port", "9001")):
        assert invoke_cli("serve", *arguments, DRIFTBAND_PORT=link).exit_code == 0
    invoke_cli("serve", DRIFTBAND_PORT="9002")
    assert [settings.web.port for settings in served_settings] == [None, 9000, 9001, 9002]


@pytest.mark.parametrize(
    ("command", "name", "value"),
    [
        ("serve", "port", "http"),
        ("serve", "stdin", "perhaps"),
        ("serve", "host", "0.0.0.0"),
        ("serve", "token", "too-short"),
        ("replay in.csv", "alpha", "2"),
        ("replay in.csv", "max_series", "0"),
        ("replay in.csv", "method", "best"),
        ("replay in.csv", "forecaster", "python:absent.py:make"),
        ("replay in.csv", "zone", "Mars/Olympus"),
    ],
)
@pytest.mark.usefixtures("served_settings")
def test_an_error_names_the_variable_or_key_that_held_the_value(
    invoke_cli, tmp_path, command, name, value
):
    variable = f"DRIFTBAND_{name.upper()}"
    (tmp_path / "d.toml").write_text(f'{name} = "{value}"')
    from_variable = invoke_cli(*command.split(), **{variable: value})
    from_file = invoke_cli(*command.split(), "--config", "d.toml")
    assert from_variable.exit_code and variable in from_variable.stderr
    assert from_file.exit_code and f"{name} in d.toml" in from_file.stderr
    assert "too-short" not in from_variable.stderr + from_file.stderr


def test_an_error_names_the_flag_that_overrode_a_variable(invoke_cli):
    result = invoke_cli("replay", "in.csv", "--horizon", "0", DRIFTBAND_HORIZON="2")
    assert "--horizon: " in result.stderr and "DRIFTBAND_HORIZON" not in result.stderr


def test_a_missing_config_file_names_its_variable(invoke_cli):
    assert "DRIFTBAND_CONFIG" in invoke_cli("replay", "in.csv", DRIFTBAND_CONFIG="absent").stderr


def test_shared_flat_name_reaches_every_section_that_has_it(invoke_cli, served_settings):
    invoke_cli("serve", "--zone", "Europe/Berlin", "--format", "ttn", "--mqtt", "localhost")
    (settings,) = served_settings
    assert settings.engine.zone == settings.mapping.zone == "Europe/Berlin"
    assert settings.mapping.time_path == ("received_at",)
    assert (settings.feed.mqtt_topic, settings.feed.mqtt_version) == (("v3/+/devices/+/up",), 3)


def test_invalid_value_is_reported_once_and_hides_errors_that_follow_from_it(invoke_cli):
    result = invoke_cli("serve", "--format", "ttm", "--mqtt", "localhost", "--port", "-1")
    assert result.stderr.count("--format: ") == result.stderr.count("--port: ") == 1
    assert "--mqtt-topic" not in result.stderr


def test_config_file_may_hold_keys_of_other_commands(invoke_cli, served_settings, tmp_path):
    (tmp_path / "d.toml").write_text("epochs = 3\nlags = 2\nseconds = 1\nreport = 'r.html'")
    assert invoke_cli("serve", "--config", "d.toml").exit_code == 0
    assert served_settings[0].embedded.data == "driftband-data"


@pytest.mark.parametrize("flags", [(), ("--debug",)])
def test_traceback_is_logged_only_with_debug(invoke_cli, caplog, flags):
    caplog.set_level(logging.DEBUG, "driftband")  # This restores the level after the test.
    result = invoke_cli(*flags, "replay", "in.csv", "--method", "best")
    assert result.exit_code == 1 and "best" in result.stderr
    assert ("Traceback" in caplog.text) == bool(flags)

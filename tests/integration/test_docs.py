"""The manual's examples run, and its commands and links exist."""

import doctest
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from broker import find_free_port
from support import REPOSITORY_ROOT, require_dependency, start_server, wait_until

from driftband.streams.cli import main

PAGES = {
    page.name: page
    for page in (REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md")))
}


def for_pages_containing(text):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES.values() if text in page.read_text()], ids=lambda p: p.name
    )


def find_code_block(page, substring):
    blocks = re.findall(r"^```\w*\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)
    return next(text for text in blocks if substring in text)


def run_shell(script, directory):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": directory, "env": os.environ | {"PATH": path}, "text": True, "timeout": 600}
    return subprocess.run(["sh", "-ec", script], check=True, capture_output=True, **options)


@for_pages_containing(">>>")
def test_python_examples_run(page):
    text = page.read_text().replace("```", "\n")
    test = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    assert doctest.DocTestRunner().run(test).failed == 0


@for_pages_containing("](")
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_documented_flags_exist():
    text = "\n".join(page.read_text() for page in PAGES.values())
    invocations = re.findall(r"driftband (serve|replay|compare|demo|train \w+) ([^`#\n]*)", text)
    assert len(invocations) > 20
    for names, arguments in invocations:
        command = main
        for name in names.split():
            command = command.get_command(None, name)
        flags = {"--help"}.union(*(option.opts for option in command.params))
        assert set(re.findall(r"--[\w-]+", arguments)) <= flags, arguments


def test_file_example_prints_documented_output(tmp_path):
    completed = run_shell(find_code_block("files.md", "printf"), tmp_path)
    printed = set((completed.stderr + completed.stdout).splitlines())
    assert set(find_code_block("files.md", "Reading pump.csv").splitlines()) <= printed


def test_mapping_example_issues_interval(tmp_path):
    assert (
        '"series":"a7/air.co2"'
        in run_shell(find_code_block("feeds.md", "--stdin"), tmp_path).stdout
    )


@pytest.mark.servers
def test_tutorial_goes_from_csv_file_to_firing_alert(tmp_path):
    require_dependency(shutil.which("curl"), "needs curl: apt-get install curl")
    port = str(find_free_port())

    def get_block(substring):
        return find_code_block("tutorial.md", substring).replace("8642", port)

    run_shell(get_block("> fan.csv"), tmp_path)
    run_shell(get_block("driftband replay"), tmp_path)
    last_row = run_shell(get_block("grep T23:59"), tmp_path).stdout
    assert re.fullmatch(r"fan,2026-01-12T23:59:00\S*,calibrated,\S+\n", last_row)
    assert (tmp_path / "report.html").exists()

    with start_server(tmp_path, *get_block("driftband serve").split()[2:]):
        response = run_shell(get_block("/readings"), tmp_path).stdout
        assert json.loads(response) == json.loads(get_block('"accepted"'))
        expected_metric = get_block('kind="error_shift"')
        wait_until(lambda: expected_metric in run_shell(get_block("/metrics"), tmp_path).stdout)


@pytest.mark.servers
def test_kafka_quick_start_issues_interval(kafka, prefix, tmp_path):
    require_dependency(shutil.which("kcat"), "needs kcat: apt-get install kcat")
    script = find_code_block("README.md", "kcat").replace("127.0.0.1:9092", kafka.address)
    serve, send, read = script.replace("driftband.", f"{prefix}.").splitlines()
    with start_server(tmp_path, *serve.split()[2:], "--prefix", prefix, "--port", 0):
        assert '"forecast":4.2' in run_shell(f"{send}\n{read} -c 1", tmp_path).stdout

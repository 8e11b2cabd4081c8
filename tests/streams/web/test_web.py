"""The web server of real workers, on loopback."""

import gzip
import json
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families
from support import START_TIME_S, build_readings, require_dependency, run_driftband, wait_until
from web_support import XSS_PAYLOAD, open_browser_page, start_web_worker

from driftband.streams.web.readings_endpoint import MAX_BODY_BYTES
from driftband.streams.web.settings import DEFAULT_PORT

pytestmark = pytest.mark.servers
expect.set_options(timeout=30_000)

TOKEN = "a-token-of-enough-length"
NOISE = np.random.default_rng(0).normal(size=1000)
SHIFTED_NOISE = NOISE * np.repeat([1, 8], [960, 40])


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """A worker at default settings, started while the default port is in use."""
    with ExitStack() as stack:
        with suppress(OSError):  # Another process may already hold it.
            stack.enter_context(socket.create_server(("127.0.0.1", DEFAULT_PORT)))
        client = stack.enter_context(start_web_worker(tmp_path_factory.mktemp("site")))
        client.post(
            build_readings(NOISE, "healthy")
            + build_readings(SHIFTED_NOISE, XSS_PAYLOAD)
            + [{"series": [XSS_PAYLOAD]}]
        )
        wait_until(lambda: client.get("/api/overview")["rejects"])
        yield client


def test_server_falls_back_to_free_port_when_default_is_in_use(client):
    assert client.address.startswith("http://127.0.0.1:") and client.port != DEFAULT_PORT
    assert client.get_status("/healthz") == client.get_status("/readyz") == 200


def test_explicit_port_in_use_is_an_error(client, tmp_path):
    result = run_driftband("serve", "--port", client.port, check=False, cwd=tmp_path)
    assert result.returncode and "--port" in result.stderr and "Traceback" not in result.stderr


def test_metrics_pass_promtool_and_name_no_series(client):
    require_dependency(shutil.which("promtool"), "needs promtool, from Prometheus")
    text = client.open("/metrics").read()
    subprocess.run(["promtool", "check", "metrics"], input=text, check=True)
    samples = {
        (sample.name.removeprefix("driftband_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text.decode())
        for sample in family.samples
    }
    assert samples["readings_total",] == client.get("/api/overview")["readings"] >= 2000
    assert samples["rejects_total", "bad_field"] == samples["alerts_firing", "error_shift"] == 1
    assert samples["rejects_total", "time_leap"] == 0
    assert 0.85 < samples["covered_total", "0.1"] / samples["scored_total", "0.1"] < 0.93
    assert samples["series_removed_total", "expired"] == 0
    assert samples["latency_seconds_count",] > 0
    assert b"healthy" not in text


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Host": "127.0.0.1.rebound.example", "Sec_Fetch_Site": "same-origin"},
        {"Host": "[oops"},
        {"Origin": "https://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "same-site"},
    ],
    ids=str,
)
def test_cross_origin_requests_are_forbidden(client, headers):
    for path in ("/api/overview", "/api/series?name=healthy", "/api/events", "/metrics"):
        assert client.get_status(path, **headers) == 403
    assert client.get_status("/readings", b'{"series":"foreign","value":1}', **headers) == 403
    assert client.get("/api/series", name="foreign") is None


def test_invalid_requests_get_client_error_statuses(client):
    assert (
        client.get_status("/api/overview", Host="localhost:9", Origin="http://localhost:9") == 200
    )
    for path in (
        "/api/series",
        "/api/series?name=healthy&after=soon",
        "/api/events?output=unknown",
    ):
        assert client.get_status(path) == 400
    for path in ("/api/series?name=%ff%00", "/../server.py", "/tables", "/router"):
        assert client.get_status(path) == 404
    assert client.get_status("/readings", b"") == 400
    assert client.get_status("/readings", b"not gzip", Content_Encoding="gzip") == 400


def test_body_size_limit_applies_after_decompression(client):
    record = json.dumps(build_readings([7], "zipped")[0]).encode()
    assert client.get_status("/readings", gzip.compress(record), Content_Encoding="gzip") == 202
    wait_until(lambda: (view := client.get("/api/series", name="zipped")) and view["readings"])
    assert client.get("/api/series", name="zipped")["points"]["value"] == [7]
    oversized = gzip.compress(record + b" " * 4 * MAX_BODY_BYTES)
    assert client.get_status("/readings", oversized, Content_Encoding="gzip") == 413
    assert client.get_status("/readings", b"{}", Content_Length=str(MAX_BODY_BYTES + 1)) == 413


def test_event_stream_filters_by_series(client):
    name = "two\n\nlines"
    with client.open("/api/events?series=two%0A%0Alines") as stream:
        assert stream.headers["Content-Type"] == "text/event-stream"
        assert [stream.readline()[:3] for _ in range(3)] == [b":\n", b"id:", b"\n"]
        client.post(build_readings([1], "excluded") + build_readings([1, 2], name))
        lines = [stream.readline() for _ in range(8)]
    assert lines[0::4] == [b"event: intervals\n"] * 2
    assert [json.loads(line.removeprefix(b"data: "))["series"] for line in lines[1::4]] == [
        name
    ] * 2


def count_pixels(page, chart, color):
    """Count the pixels of `chart` that have the value of the CSS variable `color`."""
    script = """([chart, color]) => {
        const canvas = document.querySelector(`#${chart} canvas`);
        const expected = getComputedStyle(document.body).getPropertyValue(`--${color}`);
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        const pixel = parseInt("ff" + expected.match(/\\w\\w/g).reverse().join(""), 16);
        return new Uint32Array(data.buffer).filter((value) => value === pixel).length;
    }"""
    return page.evaluate(script, [chart, color])


def test_dashboard_updates_searches_and_escapes_names(client):
    with open_browser_page() as page:
        page.goto(client.address)
        expect(page.locator("#rows .name").first).to_have_text(XSS_PAYLOAD)
        expect(page.locator("#name")).to_have_text(XSS_PAYLOAD)
        expect(page.locator("#alert-rows")).to_contain_text(f"errors of {XSS_PAYLOAD}")
        expect(page.locator("#reject-rows")).to_contain_text(XSS_PAYLOAD)
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            wait_until(lambda: count_pixels(page, "band-chart", "miss") > 100)

        page.fill("#search", "HEALTHY")
        expect(page.locator("#rows a")).to_have_count(1)
        page.click("#rows a")
        expect(page.locator("#name")).to_have_text("healthy")
        client.post(build_readings([12.375], "healthy", start=START_TIME_S + 60 * len(NOISE)))
        expect(page.locator("#readout .error")).to_have_text("12.375")
        page.check("#relative")
        chart = page.locator("#band-chart .u-over")
        chart.drag_to(
            chart, source_position={"x": 50, "y": 50}, target_position={"x": 150, "y": 50}
        )
        expect(page.locator("#readout")).to_contain_text("Adjustment")
        assert (
            page.evaluate("seriesView.plots.map((plot) => plot.scales.x.max)")[-1]
            < START_TIME_S + 60 * 900
        )


def read_counter(client, name):
    families = text_string_to_metric_families(client.open("/metrics").read().decode())
    return next(family for family in families if family.name == name).samples[0].value


def test_open_dashboard_inserts_late_and_equal_time_readings(client):
    records = build_readings(NOISE[:300].round(3), "delayed")
    repeated_time = records[-1] | {"value": 0.125}
    late_count = read_counter(client, "driftband_late_readings")
    client.post(records[10:150] + records[200:])
    with open_browser_page() as page:
        page.goto(f"{client.address}/#series=delayed")

        def wait_for_chart(expected_records):
            expected = [record["value"] for record in expected_records]
            wait_until(lambda: page.evaluate("seriesView.series?.points.value") == expected)

        wait_for_chart(records[10:150] + records[200:])
        client.post(records[150:200] + records[:10])
        wait_for_chart(records)
        latest_value = str(records[-1]["value"]).replace("-", "\N{MINUS SIGN}")
        expect(page.locator("#readout dd").first).to_have_text(latest_value)
        client.post([repeated_time])
        wait_for_chart([*records, repeated_time])
        expect(page.locator("#readout dd").first).to_have_text("0.125")
        page.click("#span label:last-child")
        page.hover("#band-chart .u-over", position={"x": 0, "y": 50})
        expect(page.locator("#readout")).to_contain_text("\N{INFINITY}")
    assert read_counter(client, "driftband_late_readings") == late_count + 60
    assert read_counter(client, "driftband_expired_forecasts") == 0


def test_report_renders_offline_with_dashboard_views(tmp_path):
    closing_tag = "</script><!--<script>"
    records = (
        build_readings(NOISE, closing_tag)
        + build_readings([*SHIFTED_NOISE, *NOISE], XSS_PAYLOAD)
        + [{"series": XSS_PAYLOAD, "value": [1]}]
    )
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    summary = run_driftband("replay", "in.jsonl", "--report", "run.html", cwd=tmp_path).stdout
    with open_browser_page(offline=True) as page:
        page.goto((tmp_path / "run.html").as_uri())
        expect(page.locator("#rows .name")).to_have_text([XSS_PAYLOAD, closing_tag])
        expect(page.locator("#alert-rows")).to_contain_text("resolved")
        expect(page.locator("#alert-rows")).to_contain_text("with mean absolute error at")
        expect(page.locator("#reject-rows")).to_contain_text("row 3,001")
        expect(page.locator("#reasons")).to_have_text("1 bad field")
        expect(page.locator("#totals")).to_contain_text("Tail coverage")
        displayed_coverage = float(page.inner_text("#coverage").rstrip("%"))
        assert displayed_coverage == pytest.approx(
            float(summary.split("coverage ")[1][:5]), abs=0.06
        )
        assert page.evaluate("seriesView.series.points.time.length") == 2000
        assert count_pixels(page, "band-chart", "miss") > 100
        page.click("#rows a:last-child")
        expect(page.locator("#name")).to_have_text(closing_tag)


@pytest.mark.parametrize("flags", [("--host", "0.0.0.0"), ("--host", ""), ("--token", "short")])
def test_non_loopback_host_requires_valid_token(flags, tmp_path):
    result = run_driftband("serve", *flags, check=False, cwd=tmp_path)
    assert result.returncode and "token" in result.stderr.lower()


def test_token_protects_all_data_and_page_prompts_for_it(tmp_path):
    bearer = {"Authorization": f"Bearer {TOKEN}"}
    with (
        start_web_worker(tmp_path, "--token", TOKEN, "--port", 0) as client,
        open_browser_page() as page,
    ):
        for path in ("/api/overview", "/api/series?name=s", "/api/events", "/metrics"):
            for invalid_header in ("", "Bearer ", f"Bearer {TOKEN}x", "Bearer é", f"Basic {TOKEN}"):
                assert client.get_status(path, Authorization=invalid_header) == 401
        assert client.get_status("/readings", b'{"series":"s","value":1}') == 401
        assert (
            client.get_status("/readyz")
            == client.get_status("/metrics", Host="w.example", **bearer)
            == 200
        )
        client.post(build_readings([1], "protected"), **bearer)
        page.goto(client.address)
        page.fill("#token", TOKEN)
        page.press("#token", "Enter")
        expect(page.locator("#name")).to_have_text("protected")
        page.evaluate("sessionStorage.clear()")
        expect(page.locator("#login")).to_be_visible()
        page.goto(f"{client.address}/#token={TOKEN}")
        expect(page.locator("#name")).to_be_visible()
        assert TOKEN not in page.url
    assert TOKEN not in (tmp_path / "serve.log").read_text()


def test_each_worker_shows_series_of_all_workers(kafka, prefix, tmp_path):
    flags = ("--broker", kafka.address, "--prefix", prefix, "--partitions", 4)
    names = [f"s{i}" for i in range(20)]
    with (
        start_web_worker(tmp_path / "a", *flags) as first,
        start_web_worker(tmp_path / "b", *flags) as second,
    ):

        def is_rebalanced():
            overview = first.get("/api/overview")
            return overview["workers"] == 2 and overview["served"] == [0, 1, 2, 3] and overview

        wait_until(
            lambda: b"driftband_lag_records{" in second.open("/metrics").read() and is_rebalanced()
        )
        first.post([record for name in names for record in build_readings(NOISE[:40], name)])
        wait_until(lambda: second.get("/api/overview")["readings"] == 800)
        for client in (first, second):
            assert b"driftband_series 20.0" not in client.open("/metrics").read()
            assert sorted(row["series"] for row in client.get("/api/overview")["worst"]) == sorted(
                names
            )
            assert client.get("/api/overview", search="s1")["matches"] == 11
            for name in names:
                assert client.get("/api/series", name=name)["points"]["value"] == list(NOISE[:40])

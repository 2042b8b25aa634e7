"""`probe` on vLLM 0.9.2's real API server and scheduler, which starve Guard 4's 16-tile image."""

import json
import threading
from contextlib import contextmanager

import pytest

import mmlab
from tests.support.figures import flaws, title_of
from tests.support.scheduler_server import (
    GUARD,
    SIXTEEN_TILES,
    complete,
    open_requests,
    running_requests,
    scheduler_server,
    wait_until,
)

ONE_TILE = [{"role": "user", "content": ["Is this all right to post?", (300, 300)]}]


@pytest.fixture(scope="module")
def server():
    with scheduler_server() as url, mmlab.connect(url) as engine:
        yield engine


@contextmanager
def stuck_image(server):
    with open_requests(server, SIXTEEN_TILES):
        wait_until(lambda: running_requests(server) == 1)
        yield
    wait_until(lambda: running_requests(server) == 0)


@contextmanager
def short_requests(server):
    """Keep one request for a few tokens in flight, as Guard 4's clients do."""
    stop = threading.Event()

    def send():
        while not stop.is_set():
            complete(server, 8)

    client = threading.Thread(target=send)
    client.start()
    try:
        yield
    finally:
        stop.set()
        client.join()


def codes(result):
    return [finding.code for finding in result.findings]


def test_a_small_image_is_answered(server):
    probe = mmlab.probe(server.url, ONE_TILE, seconds=0.5)
    assert (probe.state, probe.request_outcome, codes(probe)) == ("healthy", "answered", [])
    assert probe.tokenized.matches == "unexpanded"


def test_the_image_that_hangs_is_sent_only_if_asked_and_is_then_cancelled(server):
    withheld = mmlab.probe(server.url, SIXTEEN_TILES, seconds=0.5)
    assert (withheld.state, withheld.request_outcome) == ("healthy", "would starve")
    assert (codes(withheld)[0], withheld.sent, withheld.tokenized) == ("encoder-hang", None, None)
    assert running_requests(server) == 0

    sent = mmlab.probe(server.url, SIXTEEN_TILES, send=True, seconds=1, timeout=3)
    assert (sent.state, sent.request_outcome) == ("starved", "starves")
    assert (sent.errors[0].code, sent.errors[0].how) == ("encoder-hang", "calculated and measured")
    assert sent.counters[-1].running == 1
    wait_until(lambda: running_requests(server) == 0)


def test_another_clients_stuck_image_makes_the_server_starved(server, command, tmp_path):
    request = json.dumps({"messages": SIXTEEN_TILES})
    with stuck_image(server):
        saved = ("--report", tmp_path / "bug.zip", "--plot", tmp_path / "counters.png")
        status, answer = command("probe", server.url, request, "--seconds", 1, *saved)
        innocent = mmlab.probe(server.url, ONE_TILE, seconds=0.5)
        diagnosis = mmlab.diagnose(ONE_TILE, serve=server)
    assert (status, answer["state"], answer["request_outcome"]) == (1, "starved", "would starve")
    assert [row["code"] for row in answer["findings"]][:2] == ["request-starved", "encoder-hang"]
    assert "--max-num-batched-tokens 2467" in answer["findings"][0]["fix"]
    assert (innocent.state, innocent.request_outcome) == ("starved", "answered")
    assert (diagnosis.status, codes(diagnosis)[0]) == ("fault", "request-starved")

    report = mmlab.open_report(tmp_path / "bug.zip")
    assert (report.results[0].state, report.finding.code) == ("starved", "encoder-hang")
    assert b"all right to post" not in report.to_bytes(".json")
    figure = mmlab.plot(report.results[0])
    assert (flaws(figure), "starving 1 request" in title_of(figure)) == ([], True)


@pytest.mark.slow
def test_a_stuck_image_is_seen_among_other_traffic(server):
    def state():
        return mmlab.probe(server.url, seconds=2, timeout=4).state

    with short_requests(server):
        assert state() == "healthy"
    with stuck_image(server), short_requests(server):
        assert state() == "starved"
    # The first three requests are abandoned in mid-answer, which vLLM's counters never show.
    long_answers = {"max_tokens": 4000, "ignore_eos": True}
    with open_requests(server, "Hello", 3, **long_answers):
        wait_until(lambda: running_requests(server) == 3)
        assert state() == "healthy"
    with stuck_image(server), open_requests(server, "Hello", 3, **long_answers):
        wait_until(lambda: running_requests(server) == 4)
        assert state() == "starved"
    wait_until(lambda: running_requests(server) == 0)


def test_the_explorer_probes_with_the_readers_request_and_reports_both(server):
    explorer = mmlab.explore(mmlab.diagnose(mmlab.sample("guard4-square-image.json")))
    explorer.controls["paste"].value = json.dumps({"model": GUARD, "messages": ONE_TILE})
    explorer.controls["url"].value = server.url
    explorer.controls["probe"].click()
    diagnosis, probe = explorer.report(shrink=True).results
    assert (diagnosis.errors, probe.state, probe.request_outcome) == ((), "healthy", "answered")
    explorer.controls["url"].value = ""
    assert len(explorer.report().results) == 1

"""A log's failures: their kind, their HTTP status, whose they are, and whether they did harm."""

import pytest

from mmlab.read.log import read_log

START = "INFO 07-14 10:00:05 [api_server.py:1395] vLLM API server version 0.11.0"
READY = "INFO:     Application startup complete."
ALARM = "ERROR 07-14 10:00:20 [moe.py:27] Failed to import Triton kernels."
CRASH = 'Traceback (most recent call last):\n  File "/x/vllm/core.py", line 1, in f\n    g()\nKeyError: 1'
FINISHED = "Processed prompts: 100%|██████████| 1/1 [00:01<00:00,  1.20s/it]"
AT_EXIT = (
    "ERROR 10-14 10:01:30 [a.py:5] Engine core proc 0 died unexpectedly, shutting down client."
)


def access(status, request="POST /v1/chat/completions"):
    return f'INFO:     127.0.0.1:5 - "{request} HTTP/1.1" {status}'


def read(*lines):
    return read_log("\n".join(lines))


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("vllm-1 exited with code 137", "killed"),
        ("      Reason:       OOMKilled", "killed"),
        ("      Exit Code:    137", "killed"),
        ("a1b2  vllm/vllm-openai  Exited (137) 2 minutes ago", "killed"),
        ("vllm.service: Main process exited, code=killed, status=9/KILL", "killed"),
        ("WARNING 07-14 10:00:20 [a.py:1] Worker was terminated by signal 9", "killed"),
        ("ERROR 07-14 10:00:20 [a.py:1] Worker pid 7 died, exit code: -9", "killed"),
        ("Killed", "killed"),
        ("vllm-1 exited with code 139", "crash"),
        ("vllm-1 exited with code 1", "crash"),
        ("vllm-1 exited with code 0", None),
        ("vllm-1 exited with code 143", None),
    ],
)
def test_a_process_that_ends_badly_is_a_fault(line, kind):
    failures = [(f.kind, f.is_fault) for f in read(START, READY, line).failures]
    assert failures == ([(kind, True)] if kind else [])


@pytest.mark.parametrize(
    ("line", "kind", "status"),
    [
        (access("401 Unauthorized"), "status", 401),
        (access("404 Not Found", "POST /chat/completions"), "status", 404),
        ("<h1>502 Bad Gateway</h1>", "status", 502),
        ("openai.InternalServerError: Internal Server Error", "status", 500),
        ("openai.NotFoundError: Error code: 404", "status", 404),
        ("openai.BadRequestError: Error code: 400 - {'message': 'Too long'}", "exception", 400),
        ('{"object":"error","message":"Too long","code":400}', "reply", 400),
        ("HTTPError: 403 Client Error: Forbidden for url: http://h/v1/completions", "status", 403),
        ("HTTPError: 403 Client Error: Forbidden for url: http://h/cat.png", "exception", None),
    ],
)
def test_a_status_is_kept_as_a_number(line, kind, status):
    (failure,) = read(line).failures
    assert (failure.kind, failure.status, failure.is_fault) == (kind, status, True)


@pytest.mark.parametrize(
    ("lines", "is_overcome"),
    [
        ([START, ALARM, READY], True),
        ([START, CRASH, READY], True),
        ([START, CRASH, START, READY], True),
        ([READY, ALARM, access("200 OK")], True),
        ([START, access("503", "GET /health"), READY], True),
        ([START, FINISHED, "A tower.", AT_EXIT], True),
        ([START, ALARM, FINISHED], True),
        ([START, ALARM], False),
        ([START, AT_EXIT], False),
        ([START, FINISHED, "Processed prompts:   0%|", AT_EXIT], False),
        ([START, READY, CRASH, access("200 OK")], False),
        ([START, READY, CRASH, START, READY], False),
        ([CRASH, START, READY], False),
        ([START, READY, access("500"), access("200 OK")], False),
        ([START, READY, access("400"), access("200 OK")], False),
        (
            [READY, "ERROR 07-14 10:00:20 [a.py:1] Error in preprocessing prompt", access("200")],
            False,
        ),
    ],
)
def test_a_later_success_outweighs_an_alarm_but_no_failed_request(lines, is_overcome):
    log = read(*lines)
    assert [failure.is_overcome for failure in log.failures] == [is_overcome]
    assert not (is_overcome and log.failures[0].chain[0].message in log.remarks.split("\n"))


def test_a_success_in_another_log_outweighs_nothing():
    assert not read_log(f"{START}\n{CRASH}", READY).failures[0].is_overcome


def test_an_error_that_returns_after_the_start_counts():
    assert [f.is_overcome for f in read(START, CRASH, READY, CRASH).failures] == [False]


def test_only_the_last_start_tells_whether_the_server_is_up():
    assert read(START, READY).has_started
    assert not read(START, READY, START).has_started


SITE = "/opt/vllm-env/lib/python3.12/site-packages"


@pytest.mark.parametrize(
    ("paths", "code", "is_foreign"),
    [
        (["app.py"], "connect(dsn)", True),
        (["app.py", f"{SITE}/sqlalchemy/engine/base.py"], "connect(dsn)", True),
        (["app.py", f"{SITE}/vllm/config.py"], "go()", False),
        (["app.py", f"{SITE}/httpx/_client.py"], "go()", False),
        (["app.py"], "from vllm import LLM", False),
        (["/opt/conda/bin/vllm"], "main()", False),
        ([f"{SITE}/torch/nn/module.py"], "go()", False),  # it was cut, and may be vLLM's
    ],
)
def test_another_programs_traceback_is_marked(paths, code, is_foreign):
    frames = [f'  File "{path}", line 1, in f\n    {code}' for path in paths]
    (failure,) = read("Traceback (most recent call last):", *frames, "KeyError: 1").failures
    assert failure.is_foreign == is_foreign

"""An error that the catalogue lacks gets its place and a next step, and never a cause."""

import pytest

import mmlab

SITE = "/opt/env/lib/python3.12/site-packages"
DIED = "RuntimeError: Engine core initialization failed. See root cause above."
STARTED = "INFO 07-21 10:00:01 [api_server.py:1395] vLLM API server version 0.35.0\n"
SERVE = "vllm serve google/gemma-3-4b-it --max-model-len 8192"
NO_CAUSE = {"unknown-error", "not-checked"}


def traceback(place, function, exception):
    frame = f'  File "{place}", line 7, in {function}\n    go()'
    return f"Traceback (most recent call last):\n{frame}\n{exception}\n"


def first(*paste, **given):
    return mmlab.diagnose(*paste, **given).findings[0]


@pytest.mark.parametrize(
    ("place", "function", "error", "stage"),
    [
        ("vllm/lora/a.py", "f", "AssertionError", "LoRA"),
        ("vllm/models/qwen.py", "load_weights", "TypeError: bad dtype", "loading the weights"),
        ("vllm/models/m.py", "_call_hf_processor", "TypeError: odd video", "processor"),
        ("vllm/v1/attention/backends/x.py", "build", "ValueError: odd AWQ", "attention backend"),
    ],
)
def test_an_unknown_error_is_placed_by_its_frames(place, function, error, stage):
    found = first(log=traceback(f"{SITE}/{place}", function, error))
    assert (found.code, found.severity) == ("unknown-error", "error")
    assert stage in found.message
    assert ("mmlab verify" in found.fix) == (stage == "processor")


@pytest.mark.parametrize(
    "paste",
    [
        "vLLM gives a wrong answer. To be transparent, I am new to this.",
        "vllm goes OOM as it starts.",
        "vllm 部署后爆显存，启动失败",
        "vLLM fails on RGBA pictures.",
        "Qwen2.5-VL-72B on vLLM writes only !!!!!!!!",
        "vllm stops, and the error is: LoRA slots are used up",
        traceback("/home/me/app.py", "main", "AttributeError: 'dict' object has no attribute 'x'"),
        traceback("/media/disk/flash_attn/run.py", "main", "OSError: at /data/awq/lora/x"),
        traceback(f"{SITE}/redis/client.py", "get", "redis.ConnectionError: Connection refused"),
        "2026/01/02 10:00:00 [error] 7#7: connect() failed (111: Connection refused)\nError: upstream",
    ],
)
def test_words_and_other_programs_errors_get_no_cause(paste):
    found = mmlab.diagnose(paste)
    assert {finding.code for finding in found.findings if not finding.hypothetical} <= NO_CAUSE
    assert found.status != "no fault found"


@pytest.mark.parametrize(
    ("library", "code"), [("redis.exceptions", "unknown-error"), ("httpx", "server-unreachable")]
)
def test_only_an_http_clients_refused_connection_is_put_down_to_vllm(library, code):
    log = f"{library}.ConnectionError: Error 111. Connection refused."
    assert first(log=log, vllm="0.16.0").code == code


@pytest.mark.parametrize("given", [{}, {"vllm": "0.10.1", "gpu": "RTX 5090"}])
def test_a_dead_engine_is_not_blamed_on_its_circumstances(given):
    assert first(log=DIED, **given).code == "engine-died"


def test_a_wrapper_does_not_hide_the_unknown_error_under_it():
    root = traceback(f"{SITE}/vllm/v1/core/scheduler.py", "schedule", "KeyError: 12")
    chained = "\nThe above exception was the direct cause of the following exception:\n\n"
    found = first(log=root + chained + traceback(f"{SITE}/vllm/v1/engine/core.py", "run", DIED))
    assert (found.code, found.log_line) == ("unknown-error", "KeyError: 12")


@pytest.mark.parametrize(
    "status",
    [
        'INFO:     10.0.0.5:5 - "POST /v1/chat/completions HTTP/1.1" 500 Internal Server Error',
        "openai.InternalServerError: Internal Server Error",
        "requests.exceptions.HTTPError: 400 Client Error: Bad Request for url: http://localhost:8000/v1/chat/completions",
    ],
)
def test_a_bare_status_is_not_blamed_on_what_another_release_would_do(status):
    request = [{"role": "user", "content": [(500, 19), "Read."]}]
    found = mmlab.diagnose(request, log=status, model="Qwen/Qwen2.5-VL-3B-Instruct", gpu="A100")
    assert [error.code for error in found.errors] == ["unknown-error"]


def test_an_idle_server_is_blamed_on_the_encoder_only_by_calculation():
    log = "INFO 07-21 10:01:10 [a.py:1] Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: 0.0 tokens/s, Running: 1 reqs"

    def codes(size):
        request = [{"role": "user", "content": [size, "Look"]}]
        return mmlab.diagnose(request, log=log, model="guard4", vllm="0.9.2", gpu="A100 80GB").codes

    assert codes((1024, 1024))[0] == "encoder-hang"
    assert set(codes((336, 336))) == NO_CAUSE


def test_a_traceback_without_its_exception_asks_for_it():
    found = first(log=traceback(f"{SITE}/vllm/v1/engine/core.py", "run", ""))
    assert (found.code, "last lines" in found.fix) == ("unknown-error", True)


def test_a_known_message_outranks_a_traceback_that_is_cut_off():
    cut = traceback(f"{SITE}/uvicorn/server.py", "run", "")
    paste = f"It says At most 1 image(s) may be provided.\n```\n{cut}```"
    assert first(paste).code == "too-many-images"


def test_a_known_error_explains_a_dead_engine():
    paste = f"On vllm 0.10.1 it OOMs.\n```\nValueError: No module named 'timm'\n{DIED}\n```"
    assert [error.code for error in mmlab.diagnose(paste).errors] == ["package-missing"]


@pytest.mark.parametrize(
    "words",
    [
        "I lowered the context to avoid OOM.",
        "There is no OOM, and it does not hang!",
        "- [x] I searched for similar errors about multiple images.",
    ],
)
def test_words_that_tell_of_no_failure_raise_no_alarm(words):
    found = mmlab.diagnose(f"{words}\n```\n{SERVE}\n```", vllm="0.35.0", gpu="A100")
    assert (found.errors, found.symptom) == ((), None)


@pytest.mark.parametrize(
    "opening",
    [
        "# [Bug]: the answers are odd\n\n",
        "# Gemma crashes on some days\n\n",
        "It crashes on this:\n",
    ],
)
def test_a_complaint_beside_a_healthy_log_withholds_the_tick(opening):
    given = {"serve": SERVE, "gpu": "A100"}
    assert mmlab.diagnose(STARTED, **given).status == "no fault found"
    assert mmlab.diagnose(opening + STARTED, **given).status == "not checked"


def test_a_librarys_own_warning_is_no_complaint():
    log = f"{STARTED}This pattern will lead to incorrect tokenization in some cases.\n{STARTED}"
    assert mmlab.diagnose(log, serve=SERVE, gpu="A100").status == "no fault found"


@pytest.mark.parametrize(
    ("words", "sizes"),
    [
        ("My image is a 640*19 png.", [(640, 19)]),
        ("A 640x480 image works and a 4000x3000 image does not.", []),
        ("I send an image to 8x80 GB cards.", []),
    ],
)
def test_an_images_size_in_words(words, sizes):
    request = mmlab.diagnose(f"{words}\n```\n{SERVE}\n```").request
    assert [image.size for image in (request.images if request else ())] == sizes


@pytest.mark.parametrize(
    ("lead", "block", "symptom"),
    [
        ("The output is", "and so on, " * 9, "repeats"),
        ("The output is", "=" * 90, None),
        ("My prompt is", "<|image_pad|>" * 9, None),
    ],
)
def test_a_pasted_answer_gives_the_symptom(lead, block, symptom):
    assert mmlab.diagnose(f"{lead}\n```\n{block}\n```\n```\n{SERVE}\n```").symptom == symptom


def test_no_platform_is_a_fault_only_if_no_engine_starts():
    log = "INFO 02-10 02:49:17 [__init__.py:220] No platform detected, vLLM is running on UnspecifiedPlatform\n"
    assert first(log=log).code == "gpu-unavailable"
    assert not mmlab.diagnose(log=f"{log}INFO:     Application startup complete.").errors


def test_the_default_model_is_a_fault_only_beside_an_image():
    log = "INFO 08-14 05:46:17 [core.py:70] Initializing a V1 LLM engine (v0.9.1) with config: model='facebook/opt-125m', dtype=torch.float16"
    alone = mmlab.diagnose(log=log)
    assert (alone.deployment.model, alone.errors) == ("facebook/opt-125m", ())
    request = [{"role": "user", "content": [(64, 64), "Look"]}]
    assert first(request, log=log).code == "model-not-served"


def test_frames_are_read_behind_a_logging_prefix_and_in_markdown_links():
    text = traceback(f"{SITE}/vllm/lora/a.py", "f", "AssertionError")
    prefixed = "\n".join(f"[ocr]ERROR 08-31 16:48:08 [core.py:7] {e}" for e in text.splitlines())
    linked = f"KeyError   Traceback (most recent call last)\nFile [{SITE}/vllm/lora/a.py:7](http://localhost:8888/lab/a.py#line=6), in load(path)\n\nKeyError: 3"
    for log in (prefixed, linked):
        assert first(log=log).traceback[0].frames[0].path == "vllm/lora/a.py"


def test_an_exception_as_asyncio_prints_it():
    log = "future: <Future finished exception=ValueError('No module named 'timm'')>"
    assert first(log=log, vllm="0.35.0").code == "package-missing"


def test_paligemma_3b_is_not_gemma_3():
    found = mmlab.diagnose(model="/m/paligemma-3b-mix", symptom="repeats")
    assert "attention-config" not in found.codes

"""Failures whose message the catalogue lacks, or which have none: each gets its usual cause."""

import pytest

import mmlab
from mmlab.core import known_errors as known
from mmlab.core.finding import CAUSES
from mmlab.diagnosis.stages import NARROW_STAGES, WIDE_STAGES
from mmlab.diagnosis.topics import TOPICS

SITE = "/opt/env/lib/python3.12/site-packages"
DIED = "RuntimeError: Engine core initialization failed. See root cause above."
STARTED = "INFO 07-21 10:00:01 [api_server.py:1395] vLLM API server version 0.35.0\n"
SERVE = "vllm serve google/gemma-3-4b-it --max-model-len 8192"
ONLY_USUAL = "only the usual one"


def traceback(place, function, exception, line="go()"):
    return f'Traceback (most recent call last):\n  File "{place}", line 7, in {function}\n    {line}\n{exception}\n'


def first(*paste, **given):
    return mmlab.diagnose(*paste, **given).findings[0]


def test_each_guess_has_a_cause():
    assert {each.code for each in (*NARROW_STAGES, *WIDE_STAGES, *TOPICS)} <= set(CAUSES)


@pytest.mark.parametrize(
    ("error", "code"),
    [
        ("ValueError: frames_indices is shorter than the clip", "video-sampling"),
        ("RuntimeError: the LoRA buffers are full", "lora-unsupported"),
        ("KeyError: 'acme_vl'", "model-unsupported"),
        ("RuntimeError: failed to allocate 3 GiB of workspace", "out-of-memory"),
        ("ValueError: 7 experts do not go into tp_size 2", "parallel-size"),
        ("NotImplementedError: no AWQ kernel takes a group of 48", "quantization-unsupported"),
        ("RuntimeError: nothing was built for sm_130", "kernel-unsupported"),
        ("RuntimeError: cu_seqlens must lie on the GPU", "kernel-unsupported"),
        ("ValueError: the chat template wrote nothing", "template-refused"),
        ("ValueError: no image token was seen", "marker-missing"),
        ("ValueError: this model accepts at most one image", "too-many-images"),
        ("RuntimeError: could not decode the video", "media-unreadable"),
        ("ValueError: height 4 should be 32 or more", "image-size-rejected"),
        ("OSError: missing /models/a/b/tokenizer.json", "model-files"),
        ("RuntimeError: shape '[4, 9]' is invalid for input of size 35", "version-mismatch"),
        ("AttributeError: module 'flashinfer' has no attribute 'plan'", "version-mismatch"),
    ],
)
def test_a_new_message_is_placed_by_its_words_and_says_so(error, code):
    assert not any(known.recognise(error))
    found = first(log=error)
    assert (found.code, found.severity, ONLY_USUAL in found.message) == (code, "error", True)


@pytest.mark.parametrize(
    ("place", "function", "error", "code"),
    [
        ("vllm/lora/ops/shrink.py", "shrink", "AssertionError", "lora-unsupported"),
        ("mistral_common/tokens/instruct.py", "encode", "ValueError: odd", "template-refused"),
        ("vllm/models/qwen.py", "get_mrope_input_positions", "IndexError: 3", "marker-extra"),
        ("vllm/models/qwen.py", "load_weights", "TypeError: bad dtype", "weights-mismatch"),
        ("vllm/v1/core/scheduler.py", "schedule", "KeyError: 12", "version-mismatch"),
    ],
)
def test_a_new_message_is_placed_by_its_frames(place, function, error, code):
    assert first(log=traceback(f"{SITE}/{place}", function, error)).code == code


def test_the_line_that_raised_tells_the_topic():
    line = "metadata = VideoMetadata(**given)"
    log = traceback(f"{SITE}/vllm/models/m.py", "_call_hf_processor", "TypeError: None", line)
    assert first(log=log).code == "video-sampling"


def test_the_names_of_the_users_folders_tell_nothing():
    log = traceback("/media/disk/flash_attn/run.py", "main", "OSError: at /data/awq/lora/x")
    assert first(log=log).code == "unknown-error"


def test_a_traceback_without_its_exception_asks_for_it():
    found = first(log=traceback(f"{SITE}/vllm/v1/engine/core.py", "run", ""))
    assert (found.code, "last lines" in found.fix) == ("unknown-error", True)


@pytest.mark.parametrize(
    ("given", "earlier", "code"),
    [
        ({}, "", "engine-died"),
        ({"vllm": "0.10.1", "gpu": "RTX 5090"}, "", "kernel-unsupported"),
        ({"vllm": "0.35.0", "gpu": "RTX 5090"}, "", "engine-died"),
        ({"vllm": "0.11.0", "model": "/models/PaddleOCR-VL"}, "", "model-unsupported"),
        ({"vllm": "0.19.1", "model": "/models/PaddleOCR-VL"}, "", "engine-died"),
        ({"vllm": "0.19.1", "model": "/models/Llama-3.2-11B-Vision"}, "", "model-unsupported"),
        ({}, "Using Transformers modeling backend.", "model-unsupported"),
        ({}, "Computed max_num_seqs (min(9, 8 // 90)) to be less than 1.", "context-overflow"),
    ],
)
def test_the_circumstances_of_a_dead_engine(given, earlier, code):
    log = f"INFO 07-21 10:00:01 [a.py:1] {earlier}\n"
    assert first(log=log + DIED, **given).code == code
    assert not mmlab.diagnose(log=log, **given).errors


def test_a_known_error_needs_no_guess():
    paste = f"On vllm 0.10.1 it OOMs with large images.\n```\nValueError: No module named 'timm'\n{DIED}\n```"
    assert [each.code for each in mmlab.diagnose(paste, gpu="RTX 5090").errors] == [
        "package-missing"
    ]


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("vllm goes OOM as it starts.", "out-of-memory"),
        ("vllm 部署后爆显存，启动失败", "out-of-memory"),
        ("On vLLM the model says that it cannot see the image.", "content-dropped"),
        ("vLLM fails on RGBA pictures.", "media-unreadable"),
        ("vLLM gives an error for the second image of a chat.", "too-many-images"),
        ("Qwen2.5 VL72B on a V100 writes only !!!!!!!!", "float16-overflow"),
        ("vllm stops, and the error is: LoRA slots are used up", "lora-unsupported"),
        (
            "vllm fails with:\n```\nthe AWQ kernel wants another group\n```",
            "quantization-unsupported",
        ),
    ],
)
def test_a_failure_told_in_words(words, code):
    found = first(words)
    assert (found.code, found.severity, "only the usual" in found.message) == (code, "error", True)


@pytest.mark.parametrize(
    "words",
    [
        "I lowered the context to avoid OOM.",
        "There is no OOM, and it does not hang!",
        "I send multiple images and large videos.",
        "- [x] I searched for similar errors about multiple images.",
    ],
)
def test_words_that_tell_of_no_failure_raise_no_alarm(words):
    found = mmlab.diagnose(f"{words}\n```\n{SERVE}\n```", vllm="0.35.0", gpu="A100")
    assert (found.errors, found.symptom) == ((), None)


def test_several_images_are_no_suspect_where_the_command_admits_them():
    paste = f"It fails on two images.\n```\n{SERVE} --limit-mm-per-prompt.image 4\n```"
    assert mmlab.diagnose(paste, vllm="0.35.0", gpu="A100").status == "not checked"


@pytest.mark.parametrize(
    "opening",
    [
        "# [Bug]: the answers are odd\n\n",
        "# Gemma crashes on some days\n\n",
        "The server crashes on this:\n",
    ],
)
def test_a_complaint_beside_a_healthy_log_is_no_all_clear(opening):
    given = {"serve": SERVE, "gpu": "A100"}
    assert mmlab.diagnose(STARTED, **given).status == "no fault found"
    assert mmlab.diagnose(opening + STARTED, **given).status == "not checked"


def test_a_librarys_own_warning_is_no_complaint():
    log = f"{STARTED}This pattern will lead to incorrect tokenization in some cases.\n{STARTED}"
    assert mmlab.diagnose(log, serve=SERVE, gpu="A100").status == "no fault found"


@pytest.mark.parametrize(
    "status",
    [
        'INFO:     10.0.0.5:5 - "POST /v1/chat/completions HTTP/1.1" 500 Internal Server Error',
        "openai.InternalServerError: Internal Server Error",
        "requests.exceptions.HTTPError: 400 Client Error: Bad Request for url: http://localhost:8000/v1/chat/completions",
        "aiohttp.client_exceptions.ClientResponseError: 400, message='Bad Request', url='http://localhost:8000/v1/chat/completions'",
    ],
)
def test_a_bare_status_makes_a_suspect_of_what_might_have_raised(status):
    request = [{"role": "user", "content": [(500, 19), "Read."]}]
    given = {"model": "Qwen/Qwen2.5-VL-3B-Instruct", "gpu": "A100"}
    assert not mmlab.diagnose(request, **given).errors
    found = first(request, log=status, **given)
    assert (found.code, found.severity) == ("image-size-rejected", "error")
    assert "only the likeliest cause" in found.message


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
    assert [(e.width, e.height) for e in (request.images if request else ())] == sizes


def test_no_platform_is_a_fault_only_where_no_engine_starts():
    log = "INFO 02-10 02:49:17 [__init__.py:220] No platform detected, vLLM is running on UnspecifiedPlatform\n"
    assert first(log=log).code == "gpu-unavailable"
    assert not mmlab.diagnose(log=f"{log}INFO:     Application startup complete.").errors


def test_a_logging_prefix_of_the_users_own_hides_nothing():
    text = traceback(f"{SITE}/vllm/lora/a.py", "f", "AssertionError")
    log = "\n".join(f"[ocr]ERROR 08-31 16:48:08 [core.py:7] {e}" for e in text.splitlines())
    assert first(log=log).code == "lora-unsupported"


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


def test_a_reply_of_token_zero_is_an_overflow():
    reply = '{"choices": [{"message": {"content": "%s"}}]}' % ("!" * 40)
    assert first(f"{SERVE}\n{reply}").code == "float16-overflow"


@pytest.mark.parametrize(("rate", "code"), [("37.5", "sampling"), ("0.0", "encoder-hang")])
def test_a_server_that_still_writes_is_not_stuck(rate, code):
    log = f"INFO 07-21 10:01:10 [a.py:1] Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: {rate} tokens/s, Running: 1 reqs"
    assert first(log=log, symptom="hangs").code == code


def test_the_default_model_is_a_fault_only_beside_an_image():
    log = "INFO 08-14 05:46:17 [core.py:70] Initializing a V1 LLM engine (v0.9.1) with config: model='facebook/opt-125m', dtype=torch.float16"
    alone = mmlab.diagnose(log=log)
    assert (alone.deployment.model, alone.errors) == ("facebook/opt-125m", ())
    assert (
        first([{"role": "user", "content": [(64, 64), "Look"]}], log=log).code == "model-not-served"
    )


def test_an_exception_as_asyncio_prints_it():
    found = first(log="future: <Future finished exception=ValueError('No module named 'timm'')>")
    assert found.code == "package-missing"


def test_paligemma_3b_is_not_gemma_3():
    assert (
        "attention-config"
        not in mmlab.diagnose(model="/m/paligemma-3b-mix", symptom="repeats").codes
    )


def test_the_error_that_a_dead_worker_quotes_is_read():
    log = (
        "RuntimeError: Worker failed with error 'the AWQ kernel wants another group', please check"
    )
    assert first(log=log).code == "quantization-unsupported"


def test_a_known_message_outranks_a_traceback_that_is_cut_off():
    cut = traceback(f"{SITE}/uvicorn/server.py", "run", "")
    assert (
        first(f"It says At most 1 image(s) may be provided.\n```\n{cut}```").code
        == "too-many-images"
    )


def test_a_notebooks_frames_as_markdown_links():
    log = f"KeyError   Traceback (most recent call last)\nFile [{SITE}/vllm/lora/a.py:7](http://localhost:8888/lab/a.py#line=6), in load(path)\n\nKeyError: 3"
    assert first(log=log).code == "lora-unsupported"


def test_a_thin_image_is_a_suspect_only_where_no_calculation_clears_it():
    paste = "My 500x19 image gives me an Internal Server Error."
    assert first(paste, model="/models/acme").code == "image-size-rejected"
    assert first(paste, serve=SERVE, vllm="0.35.0", gpu="A100").code == "unknown-error"

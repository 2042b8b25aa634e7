import json

import pytest

import mmlab
from mmlab.core import known_errors as known
from mmlab.core.finding import CAUSES
from mmlab.core.messages import say
from mmlab.generate import triage
from mmlab.simulate.known_bugs import known_bugs

CASES = sorted(mmlab.sample("gemma3-translation.json").parent.glob("*.json"))
GEMMA, GUARD, MARKER = "google/gemma-3-4b-it", "meta-llama/Llama-Guard-4-12B", "<start_of_image>"
TURN = "<start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n"


def chat(*content, **options):
    return {"messages": [{"role": "user", "content": list(content)}], **options}


def raw(text, *images):
    return {"prompt": TURN.format(text), "multi_modal_data": {"image": list(images)}}


def errors(found):
    return [finding.code for finding in found.errors]


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_the_sample_cases(command, path, tmp_path):
    case = json.loads(path.read_text())
    (tmp_path / "request.json").write_text(json.dumps(case["request"]))
    flags = [
        word
        for key in ("serve", "vllm", "transformers", "gpu")
        if key in case
        for word in (f"--{key}", case[key])
    ]
    status, answer = command("diagnose", tmp_path / "request.json", *flags)
    found = [each for each in answer["findings"] if each["severity"] == "error"]
    assert [each["code"] for each in found] == case["expect"]
    assert all(each["fix_checked"] for each in found)
    assert status == len(found)


MORE_TILES = chat("Look", (4000, 4000), mm_processor_kwargs={"max_patches": 25})
FAULTS = {
    "token-drift": (raw(f"a\n\n\n{MARKER}b", (9, 9)), GEMMA, {}),
    "marker-extra": (chat(f"{MARKER} and", (9, 9)), GEMMA, {}),
    "too-many-images": (chat((9, 9), (9, 9)), f"{GEMMA} --limit-mm-per-prompt.image 1", {}),
    "image-size-rejected": (chat((5000, 20)), "Qwen/Qwen3-VL-8B-Instruct", {}),
    "image-truncated": (chat((9, 9), "word " * 90, truncate_prompt_tokens=30), GEMMA, {}),
    "context-overflow": (chat("Hi", max_tokens=9000), f"{GEMMA} --max-model-len 8k", {}),
    "encoder-rejected": (MORE_TILES, f"{GUARD} --trust-request-mm-kwargs", {}),
    "request-kwargs-refused": (MORE_TILES, GUARD, {}),
    "request-invalid": (chat("Hi", top_p=0, max_tokens=-1), GEMMA, {}),
    "flag-refused": (chat("Hi"), f"{GEMMA} --encoder-cache-size 9000", {"vllm": "0.34.0"}),
    "max-model-len-too-large": (chat("Hi"), f"{GEMMA} --max-model-len 200k", {}),
    "encoder-hang": (chat((9, 9)), f"{GEMMA} --max-num-batched-tokens 256", {}),
    "batch-too-small": (chat("Hi"), f"{GEMMA} --max-num-batched-tokens 512 --max-num-seqs 600", {}),
    "dtype-refused": (chat("Hi"), f"{GEMMA} --dtype half", {"gpu": "T4"}),
    "float16-overflow": (chat("Hi"), GEMMA, {"vllm": "0.8.5.post1"}),
    "bos-missing": ({"prompt_token_ids": [105, 2364, 107]}, GEMMA, {}),
    "bos-doubled": ({"prompt": "<bos>" + TURN.format("Hi")}, GEMMA, {}),
    "template-missing": (chat("Hi"), "google/gemma-3-4b-pt", {}),
    "content-dropped": (chat("Hi"), f"{GUARD} --chat-template-content-format string", {}),
    "template-refused": ([{"role": "user", "content": "a"}] * 2, GEMMA, {}),
}


def diagnose_fault(code):
    request, flags, given = FAULTS[code]
    return mmlab.diagnose(
        request, serve=f"vllm serve {flags}", **{"vllm": "0.35.0", "gpu": "A100"} | given
    )


@pytest.mark.parametrize("code", FAULTS)
def test_each_code_is_found_and_has_a_fix(code):
    """test_real_releases.py runs these faults and their fixes on the real release."""
    found = diagnose_fault(code)
    finding = found.findings[0]
    assert (finding.code, finding.severity) == (
        code,
        "warning" if code == "token-drift" else "error",
    )
    assert finding.source.startswith("https://")
    fixed = finding.passing
    assert (fixed.request, fixed.deployment) != (found.request, found.deployment)


def test_every_code_is_tested_and_documented():
    in_cases = {code for path in CASES for code in json.loads(path.read_text())["expect"]}
    others = {
        "unknown-error",
        "api-key-refused",
        "field-ignored",
        "not-checked",
        *("engine-frozen", "engine-stalled", "engine-asleep"),  # test_probe.py
        *("request-starved", "kv-cache-full", "server-overloaded"),
        *triage.CAUSES,
        *(e.code for e in known.entries()),
        *(bug.code for bug in known_bugs().values()),
    }
    assert {*FAULTS, *in_cases, *others} == set(CAUSES)
    page = (CASES[0].parents[2] / "docs" / "findings.md").read_text()
    assert [code for code in CAUSES if f"`{code}`" not in page] == []


@pytest.mark.parametrize(
    "model",
    ["gemma3", "guard4", "llama4", "gemma4", "qwen2.5-vl", "qwen3-vl", "smolvlm", "pixtral"],
)
@pytest.mark.parametrize("gpu", [None, "T4", "A100", "H100"])
def test_a_healthy_request_gets_no_error(model, gpu):
    for request in (None, chat("Hello"), chat("Two:", (1920, 1080), (640, 480), max_tokens=300)):
        found = errors(mmlab.diagnose(request, model=model, gpu=gpu))
        # A T4 makes vLLM choose float16, in which Gemma 4 cannot look at images.
        overflows = (model, gpu) == ("gemma4", "T4") and request != chat("Hello")
        assert found == (["float16-overflow"] if overflows else [])


def test_a_prompt_that_vllm_makes_fit_is_no_overflow():
    def overflows(vllm, words, **options):
        serve = f"vllm serve {GEMMA} --max-model-len 1000"
        return errors(mmlab.diagnose(chat("word " * words, **options), serve=serve, vllm=vllm))

    assert overflows("0.31.0", 500, max_tokens=900)
    assert not overflows("0.32.0", 500, max_tokens=900)
    assert overflows("0.32.0", 5000)
    assert not overflows("0.32.0", 5000, truncate_prompt_tokens=500)


def test_an_estimate_near_the_limit_is_a_warning_on_either_side():
    def severities(limit):
        found = mmlab.diagnose(
            chat("word " * 900),
            serve=f"vllm serve {GEMMA} --max-model-len {limit}",
            vllm="0.35.0",
            gpu="L4",
        )
        return [finding.severity for finding in found.findings]

    assert list(map(severities, (500, 950, 1100, 2000))) == [
        ["error"],
        ["warning"],
        ["warning"],
        [],
    ]


@pytest.mark.parametrize(
    ("roles", "model", "vllm", "fix"),
    [
        (["developer", "user"], GEMMA, "0.22.1", 'Use the role "system"'),
        (["User"], GEMMA, "0.35.0", "lower case"),
        (["system", "user"], GUARD, "0.35.0", "into a user message"),
    ],
)
def test_refused_roles_are_mended(roles, model, vllm, fix):
    messages = [{"role": role, "content": "Hi"} for role in roles]
    assert fix in mmlab.diagnose(messages, model=model, vllm=vllm).errors[0].fix


def test_a_fix_suits_the_release_or_names_another():
    def fix(vllm, *images):
        return mmlab.diagnose(chat(*images), model=GEMMA, vllm=vllm, gpu="L4").findings[0].fix

    assert fix("0.8.3", (9, 9), (9, 9)) == "Serve with --limit-mm-per-prompt image=2."
    assert fix("0.8.0", (9, 9)) == "Upgrade to vLLM 0.8.1."


def test_two_faults_get_one_fix_that_cures_both():
    serve = f"vllm serve {GEMMA} --dtype half --chat-template-content-format string"
    found = mmlab.diagnose(chat("Look", (9, 9)), serve=serve, vllm="0.8.4", gpu="A100")
    assert errors(found) == ["newline-merge", "float16-overflow"]
    assert "bfloat16" in found.findings[0].fix
    assert "openai" in found.findings[0].fix


@pytest.mark.parametrize(
    ("request_", "given", "code", "other_side"),
    [
        (
            chat("Look", (4000, 4000)),
            {"model": GUARD},
            "encoder-hang",
            "does not happen on an H100",
        ),
        (chat("Hi"), {"model": GEMMA, "gpu": "L4"}, "attention-config", "transformers 4.53.0"),
        (None, {"model": GUARD, "gpu": "L4"}, "encoder-hang", "with a "),
        (
            chat("Look", {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}),
            {"model": GUARD, "gpu": "L4"},
            "encoder-hang",
            "if the image is",
        ),
    ],
)
def test_an_unknown_gives_both_sides(request_, given, code, other_side):
    finding = mmlab.diagnose(request_, vllm="0.9.2", **given).findings[0]
    assert (finding.code, finding.severity) == (code, "warning")
    assert other_side in finding.message


@pytest.mark.parametrize(
    "given",
    [
        {"request": chat({"type": "image_embeds", "image_embeds": "AAAA"}), "model": GEMMA},
        {"request": chat({"type": "input_audio"}), "model": "gemma4"},
        {"request": chat("Hi"), "model": "someone/unheard-of"},
        {"request": chat("Hi"), "model": GEMMA, "vllm": "0.6.3"},
        {"request": chat("Hi"), "serve": f"vllm serve {GEMMA} --chat-template mine.jinja"},
    ],
)
def test_what_cannot_be_judged_is_not_called_fine(given):
    found = mmlab.diagnose(**given)
    assert found.status == "not checked"
    assert "No fault found" not in mmlab.text(found)


LOG = (
    "\x1b[1;36m(APIServer pid=1)\x1b[0;0m INFO 07-22 10:00:00 [api_server.py:1395] vLLM API server version 0.9.2\r\n"
    "INFO 07-22 10:00:00 [cli_args.py:325] non-default args: {{'model': '{model}', 'max_model_len': 16384, "
    "'api_key': ['abc'], 'mm_processor_kwargs': {{'max_patches': 16}}}}\r\n"
    "INFO 07-22 10:00:09 [config.py:2285] Chunked prefill is enabled with max_num_batched_tokens=2048.\r\n"
)


def test_a_log_gives_the_version_and_the_flags():
    found = mmlab.diagnose(chat("Look", (1024, 1024)), log=LOG.format(model=GUARD))
    assert errors(found) == ["encoder-hang"]
    assert (found.deployment.vllm, found.deployment.max_model_len) == ("0.9.2", 16384)


@pytest.mark.parametrize(
    "given",
    [
        {"serve": f"vllm serve /mnt/weights --served-model-name {GUARD} guard"},
        {"serve": "model: /mnt/weights\nserved-model-name: [llama-guard-4]"},
        {"log": "non-default args: {'model': '/mnt/weights', 'served_model_name': ['guard4']}"},
    ],
)
def test_a_path_on_the_server_is_known_by_its_served_name(given):
    found = mmlab.diagnose(chat("Look", (1024, 1024)), vllm="0.9.2", gpu="L4", **given)
    assert errors(found) == ["encoder-hang"]
    assert found.findings[0].passing.deployment.model == "/mnt/weights"
    assert "by its served name" in mmlab.text(found)


def test_collect_env_gives_the_versions_and_the_gpu():
    env = "GPU models and configuration : GPU 0: NVIDIA L4\n[pip3] transformers==4.53.1\nvLLM Version    : 0.9.2.dev357+g7f28\n"
    found = mmlab.diagnose(chat("Hi"), model=GEMMA, log=env)
    assert (errors(found), found.deployment.gpu) == (["attention-config"], "NVIDIA L4")


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        (
            say("vllm.item-over-batch", item=2496, batch=2048),
            "item-over-batch",
            "--max-num-batched-tokens 2496",
        ),
        (
            say("vllm.over-budget-embeddings", modality="image", charge=3744, budget=2448),
            "encoder-rejected",
            "3744",
        ),
        (say("vllm.no-marker", modality="image", found=0), "marker-missing", "index 0"),
        (
            say("vllm.not-found-apply", modality="image", count=1, found=0),
            "newline-merge",
            "found 0 of 1",
        ),
        (
            "The decoder prompt (length 9001) is longer than the maximum model length of 8192.",
            "context-overflow",
            "9001",
        ),
        ("The moon is full.", "unknown-error", "moon is full"),
    ],
)
def test_a_traceback_alone_is_diagnosed(line, code, words):
    found = mmlab.diagnose(
        model=GEMMA,
        vllm="0.35.0",
        gpu="L4",
        log=f"[rank0]: Traceback:\n[rank0]: ValueError: {line}\n",
    )
    assert found.codes[0] == code
    assert words in mmlab.text(found)


def test_a_hang_that_takes_both_an_unknown_release_and_an_unknown_image_is_in_the_headline():
    address = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    found = mmlab.diagnose(chat(address, "Is this safe?"), model="guard4")
    assert errors(found) == []
    assert "encoder-hang" in found.summary

"""The catalogue of messages against the places where vLLM and transformers really raise."""

import json
import re
import tomllib
from pathlib import Path

import pytest

import mmlab
from mmlab.core import known_errors as known
from mmlab.core.facts import FOLDER as FACTS
from mmlab.core.facts import read_facts
from mmlab.core.finding import CAUSES
from mmlab.core.flags import all_specs, parsers, resolve
from mmlab.core.releases import NEWEST, RELEASES
from tests.support.commands import parser_errors

FOLDER = Path(__file__).parents[1] / "error_sites"
SITES = [json.loads(line) for line in (FOLDER / "sites.jsonl").read_text().splitlines()]
GROUPS = tomllib.loads((FOLDER / "set_aside.toml").read_text())["group"]
OTHER_PROGRAMS_FLAGS = (
    "--pid",
    "--send",
    "--serve",
    "--gpus",
    "--ipc",
    "--fetch",
    "--sizes",
    "--vllm",
    "--report",
    "--image",
    "--log",
)
WORDINGS = [(entry, wording) for entry in known.entries() for wording in entry.says]


def test_each_site_is_in_the_catalogue_or_set_aside_and_not_both():
    """After `scripts/error_sites.py` has listed a new release, this names what is new in it."""
    messages = (site["message"] for site in SITES)
    unknown = {m[:70] for m in messages if not any(known.recognise(m.replace("{}", "7")))}
    assert unknown == {message for group in GROUPS for message in group["messages"]}


def test_the_list_reaches_from_the_oldest_release_to_the_newest():
    releases = {release for site in SITES for release in site["releases"]}
    assert {f"vllm {RELEASES[0].name}", f"vllm {NEWEST.name}"} < releases


def test_each_wording_has_the_values_that_its_entry_uses():
    for entry, wording in WORDINGS:
        used = set(re.findall(r"\{([a-z_]+)\}", entry.cause + entry.fix))
        assert used <= set(re.findall(r"\{#?([a-z_]+)\}", wording)), wording
        assert entry.code in CAUSES


def test_no_wording_is_hidden_by_one_of_another_cause():
    for entry, wording in WORDINGS:
        if not entry.context:
            text = re.sub(r"\{#?[a-z_]+\}|…", "7", wording)
            assert next(known.recognise(text)).entry.code == entry.code, wording


def test_each_entry_alone_is_a_fault_with_a_finished_answer():
    for entry in known.entries():
        if not entry.context and not entry.follows and entry.severity == "error":
            text = re.sub(r"\{#?[a-z_]+\}|…", "7", entry.says[0])
            first = mmlab.diagnose(log=f"ValueError: {text}", vllm="0.35.0").findings[0]
            assert (first.severity, first.how) == ("error", "log"), text
            assert first.code != "unknown-error"
            assert not re.search(r"\{[a-z_]+\}", first.message + first.fix)


def sentences():
    """Yield every sentence of mmlab's own that may name one of vLLM's flags."""
    yield from (cause.fix for cause in CAUSES.values())
    yield from (text for entry in known.entries() for text in (entry.cause, entry.fix))
    for path in sorted((FACTS / "messages").glob("*.toml")):
        if path.stem not in ("vllm", "upstream"):  # these quote other programs
            yield from tomllib.loads(path.read_text()).values()


def test_every_flag_that_a_sentence_names_can_be_typed():
    """A word after a flag counts as its value if it is a number or one of any flag's choices."""
    choices = {
        choice for parser in parsers() for spec in parser.specs.values() for choice in spec.choices
    }
    wrong = []
    for sentence in sentences():
        for flag, word in re.findall(r"(?<![\w-])(--[a-zA-Z][\w-]*\w)(?: ([\w.]*\w))?", sentence):
            if flag in OTHER_PROGRAMS_FLAGS:
                continue
            spec = all_specs().get((resolve(flag) or [""])[0])
            is_value = word in choices or word[:1].isdigit() or "." in word
            typed = f"{flag} {word}" if is_value and spec and spec.values != "none" else None
            is_known = any(flag in parser.spellings for parser in parsers())
            if not is_known or (typed and all(parser_errors(typed, p.release) for p in parsers())):
                wrong.append((flag, word))
    assert wrong == []


@pytest.mark.parametrize(
    ("log", "typed"),
    [
        (
            "User-specified max_model_len (65536) is greater than the derived max_model_len "
            "(max_position_embeddings=40960.0 or model_max_length=None in model's config.json).",
            "--max-model-len 40960",
        ),
        ("LoRA rank 48 is greater than max_lora_rank 16.", None),
        (
            "torch.bfloat16 is not supported for quantization method awq. "
            "Supported dtypes: [torch.float16]",
            "--dtype float16",
        ),
        (
            "max_num_batched_tokens (128) must be greater than or equal to max_num_seqs (256).",
            "--max-num-batched-tokens 256 --max-num-seqs 128",
        ),
    ],
)
def test_a_fix_with_a_value_from_the_log_can_be_typed(log, typed):
    (error,) = known.known_errors(log)
    with_values = re.findall(r"--[\w-]+ (?:\d[\d.]*\d|[a-z.]*float\d+)", error.fix)
    assert " ".join(with_values) == (typed or "")
    assert parser_errors(typed or "", "0.11.0") == []


@pytest.mark.parametrize(
    "log",
    [
        "ConnectionRefusedError: [Errno 111] Connection refused",
        "ModuleNotFoundError: No module named 'flask'",
        "OSError: [Errno 98] Address already in use",
        "OSError: [Errno 28] No space left on device",
        "train.py: error: unrecognized arguments: --epochs 3",
        "TypeError: Object of type datetime is not JSON serializable",
        "ImportError: cannot import name 'url_quote' from 'werkzeug.urls'",
        "binascii.Error: Incorrect padding",
        "Segmentation fault (core dumped)",
    ],
)
def test_words_that_any_program_prints_count_only_in_a_case_about_vllm(log):
    assert list(known.recognise(log, is_about_vllm=False)) == []
    assert list(known.recognise(log))


@pytest.mark.parametrize(
    ("embeddings", "placeholders", "text", "fix"),
    [
        (462, 463, "<|img|><|imgpad|><|endofimg|>Read.", "remove-token"),
        (462, 463, "Read.", "too-many-next-step"),
        (1792, 506, "Read.", "cut-short-fix"),
        (4225, 1, "Read.", "expand-fix"),
    ],
)
def test_the_numbers_tell_the_cause(embeddings, placeholders, text, fix):
    log = (
        f"ValueError: Attempted to assign 1 x {embeddings} = {embeddings} multimodal tokens to "
        f"{placeholders} placeholders"
    )
    request = [{"role": "user", "content": [(64, 64), text]}]
    first = mmlab.diagnose(request, model="org/unheard-of", vllm="0.5.5", log=log).findings[0]
    assert first.code == "placeholder-mismatch"
    assert first.fix.template == read_facts("messages/narrowing.toml")[fix]


def test_a_wording_narrows_down_the_release():
    old = "RuntimeError: Expected there to be 1 prompt updates corresponding to 1 image items, but instead found 0 prompt updates! Either the prompt text has"
    request = {
        "messages": [{"role": "user", "content": [(64, 64), "Look"]}],
        "mm_processor_kwargs": {"do_pan_and_scan": True},
    }
    diagnosis = mmlab.diagnose(request, model="gemma3", gpu="A100", log=old)
    assert "release before 0.9.2" in mmlab.text(diagnosis)
    # Only releases from 0.31.0 refuse those kwargs, and the log cannot be from one.
    assert [error.code for error in diagnosis.errors] == ["newline-merge"]

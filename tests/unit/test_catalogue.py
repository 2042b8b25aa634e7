"""The catalogue of messages against the places where vLLM and transformers really raise."""

import json
import re
import tomllib
from pathlib import Path

import pytest

import mmlab
from mmlab.core import known_errors as known
from mmlab.core.finding import CAUSES
from mmlab.core.releases import NEWEST, RELEASES

FOLDER = Path(__file__).parents[1] / "error_sites"
SITES = [json.loads(line) for line in (FOLDER / "sites.jsonl").read_text().splitlines()]
GROUPS = tomllib.loads((FOLDER / "set_aside.toml").read_text())["group"]
WORDINGS = [(entry, wording) for entry in known.entries() for wording in entry.says]


def test_each_site_is_in_the_catalogue_or_set_aside_and_not_both():
    """After `scripts/error_sites.py` has listed a new release, this names what is new in it."""
    messages = (site["message"] for site in SITES)
    unknown = {m[:70] for m in messages if not any(known.recognise(m.replace("{}", "7")))}
    assert unknown == {message for group in GROUPS for message in group["messages"]}


def test_the_list_reaches_from_the_oldest_release_to_the_newest():
    releases = {release for site in SITES for release in site["releases"]}
    assert {f"vllm {RELEASES[0].name}", f"vllm {NEWEST.name}"} < releases


def test_each_wording_gives_the_values_that_its_entry_speaks_of():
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
        if not entry.context and entry.severity == "error":
            text = re.sub(r"\{#?[a-z_]+\}|…", "7", entry.says[0])
            first = mmlab.diagnose(log=f"ValueError: {text}").findings[0]
            assert (first.severity, first.how) == ("error", "log"), text
            assert first.code != "unknown-error"
            assert not re.search(r"\{[a-z_]+\}", first.message + first.fix)


def added(each, placeholders):
    return f"ValueError: Attempted to assign {each} + {each} = {2 * each} multimodal tokens to {placeholders} placeholders"


def assigned(embeddings, placeholders):
    return f"ValueError: Attempted to assign 1 x {embeddings} = {embeddings} multimodal tokens to {placeholders} placeholders"


@pytest.mark.parametrize(
    ("log", "text", "words"),
    [
        (assigned(462, 463), "<|img|><|imgpad|><|endofimg|>Read.", "Take <|imgpad|> out"),
        (assigned(462, 463), "Read.", "earlier answers included"),
        (assigned(1792, 506), "Read.", "chunked prefill off"),
        (assigned(100, 30000), "Read.", "not the processor's expanded ids"),
        (assigned(4225, 1), "Read.", "own marker"),
        (added(256, 768), "Read.", "one marker for each image"),
        (added(256, 1024), "Read.", "not the processor's expanded ids"),
    ],
)
def test_the_numbers_tell_the_cause(log, text, words):
    request = [{"role": "user", "content": [(64, 64), text]}]
    first = mmlab.diagnose(request, model="org/unheard-of", vllm="0.5.5", log=log).findings[0]
    assert first.code == "placeholder-mismatch"
    assert words in first.fix


def test_a_wording_narrows_down_the_release():
    old = "RuntimeError: Expected there to be 1 prompt updates corresponding to 1 image items, but instead found 0 prompt updates! Either the prompt text has"
    request = {
        "messages": [{"role": "user", "content": [(64, 64), "Look"]}],
        "mm_processor_kwargs": {"do_pan_and_scan": True},
    }
    found = mmlab.diagnose(request, model="gemma3", gpu="A100", log=old)
    assert "release before 0.9.2" in mmlab.text(found)
    # Only releases from 0.31.0 refuse those kwargs, and the log cannot be from one.
    assert [each.code for each in found.errors] == ["newline-merge"]

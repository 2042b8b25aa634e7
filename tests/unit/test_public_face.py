"""What a program that follows the manual of a released mmlab may rely on."""

import doctest
import json
from operator import attrgetter
from pathlib import Path

import pytest

import mmlab
from mmlab.analysis.matrix import open_records
from tests.support.docstrings import EXAMPLES, run_example
from tests.support.public_face import json_keys, offline_commands, public_face
from tests.support.released_answers import answer_to, commands

FORMATS = Path(__file__).parents[1] / "formats"
FIRST, SECOND = (json.loads((FORMATS / f"public-face-{n}.json").read_text()) for n in (1, 2))
ANSWERS = json.loads((FORMATS / "answers-2.json").read_text())
# The fields that docs/api.md of 3b7827d gives for each kind of result.
DOCUMENTED = {
    "Trace": "verdict error workaround ids reference_ids ranges clip_ranges",
    "NewlineGrid": "verdict",
    "Costs": "images videos audio",
    "Fit": "outcome charge budget flags nearest_sizes scaled_sizes video_cures",
    "BudgetMap": "widths heights lengths faults",
    "Memory": "fits weights_bytes kv_bytes_per_request concurrency longest_context load finding cures",
    "Comparison": "curves",
    "WorstCase": "found cost profiled fit",
    "Scan": "counts problems flags tiles percentiles",
    "Diagnosis": "findings errors status sharpen reading",
    "Verification": "outcome agrees measured calculated",
    "Bisection": "edges runs",
    "Matrix": "cells",
    "Sweep": "runs rate price recommend error save",
    "Triage": "cause checks",
    "Outputs": "readings",
    "Classification": "verdict categories p_unsafe probabilities",
    "Growth": "measurements",
    "IdComparison": "vllm processor fork moved server",
}


@pytest.fixture(scope="module")
def today():
    return public_face()


@pytest.mark.parametrize("released", [FIRST, SECOND], ids=["first", "second"])
def test_every_name_argument_and_flag_is_kept(today, released):
    assert set(released["names"]) <= set(today["names"])
    for name, parameters in released["functions"].items():
        now = today["functions"][name]
        positional = [row[:2] for row in parameters if row[1] == "POSITIONAL_OR_KEYWORD"]
        assert [row[:2] for row in now[: len(positional)]] == positional, name
        defaults = {argument: default for argument, _, default in now}
        for argument, kind, default in parameters:
            assert argument in defaults or kind.startswith("VAR"), (name, argument)
            assert default is None or defaults[argument] == default, (name, argument)
        added = [row for row in now if row[0] not in [old[0] for old in parameters]]
        assert all(default is not None or "VAR" in kind for _, kind, default in added), name
    for name, flags in released["commands"].items():
        assert [flag for flag in flags if flag not in today["commands"][name]] == [], name


def test_stored_results_open_with_their_documented_fields_and_views():
    paths = sorted(FORMATS.glob("report-*.json"))
    results = [result for path in paths for result in mmlab.open_report(path).results]
    for result in results:
        attrgetter("summary", "basis", *DOCUMENTED.get(type(result).__name__, "").split())(result)
        assert mmlab.text(result)
    assert len({type(result).__name__ for result in results} & DOCUMENTED.keys()) > 14


@pytest.mark.parametrize("name", offline_commands())
def test_every_json_key_of_the_first_release_is_kept(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert set(FIRST["json"][name]) <= set(json_keys(name, *offline_commands()[name]))


def as_released(released, now):
    """Today's answer without the keys that were added."""
    if isinstance(released, dict):
        return {key: as_released(value, now[key]) for key, value in released.items()}
    if isinstance(released, list) and len(released) == len(now):
        return list(map(as_released, released, now))
    return now


@pytest.mark.parametrize("name", ANSWERS)
def test_the_codes_numbers_and_exit_status_are_those_of_the_second_release(name):
    released, now = ANSWERS[name], answer_to(commands()[name])
    for answer in (released["json"], now["json"]):
        if "findings" in answer:
            answer["findings"] = [row for row in answer["findings"] if row["severity"] != "note"]
    assert as_released(released, now) == released


@pytest.mark.parametrize("page", ["README.md", "docs/memory.md", "docs/video.md"])
def test_a_program_from_the_second_releases_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"mmlab": mmlab}
    exec(SECOND["programs"][page][0], names)
    assert page == "docs/memory.md" or names["fit"].outcome == "hang"


@pytest.mark.parametrize("name", EXAMPLES["offline"])
def test_the_docstrings_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_example(name)
    if SECOND["docstrings"].get(name) not in (None, getattr(mmlab, name).__doc__):
        today = doctest.DocTestParser().get_examples(getattr(mmlab, name).__doc__)
        for example in doctest.DocTestParser().get_examples(SECOND["docstrings"][name]):
            if example.source not in [kept.source for kept in today]:
                exec(example.source, names)


def test_each_public_function_has_an_example():
    functions = [name for name in mmlab.__all__ if name != "MmlabError"]
    assert [name for name in functions if ">>>" not in getattr(mmlab, name).__doc__] == []


def test_a_stored_matrix_of_format_1_opens():
    date, records = open_records(FORMATS / "matrix-1.json")
    assert (date, len(records), records[0].measured.ranges[0].length) == ("2026-12-25", 609, 260)

"""What a program written against the first release may rely on."""

import json
from pathlib import Path

import pytest

import mmlab
from mmlab.analysis.matrix import open_records
from tests.support.docstrings import EXAMPLES, run_example
from tests.support.public_face import json_keys, offline_commands, public_face

FORMATS = Path(__file__).parents[1] / "formats"
RELEASED = json.loads((FORMATS / "public-face-1.json").read_text())


@pytest.fixture(scope="module")
def today():
    return public_face()


def test_every_name_and_argument_is_kept(today):
    assert set(RELEASED["names"]) <= set(today["names"])
    for name, released in RELEASED["functions"].items():
        now = today["functions"][name]
        positional = [each for each in released if each[1] == "POSITIONAL_OR_KEYWORD"]
        assert [each[:2] for each in now[: len(positional)]] == [each[:2] for each in positional], (
            name
        )
        defaults = {each[0]: each[2] for each in now}
        for argument, kind, default in released:
            assert argument in defaults or kind.startswith("VAR"), (name, argument)
            assert default is None or defaults[argument] == default, (name, argument)
        added = [each for each in now if each[0] not in [old[0] for old in released]]
        assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), (
            name
        )


@pytest.mark.parametrize("part", ["classes", "commands"])
def test_every_field_and_flag_is_kept(today, part):
    for name, members in RELEASED[part].items():
        assert [each for each in members if each not in today[part][name]] == [], name


@pytest.mark.parametrize("name", offline_commands())
def test_every_json_key_is_kept(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert set(RELEASED["json"][name]) <= set(json_keys(name, *offline_commands()[name]))


def test_a_stored_matrix_of_format_1_opens():
    date, records = open_records(FORMATS / "matrix-1.json")
    assert (date, len(records), records[0].measured.ranges[0].length) == ("2026-12-25", 609, 260)


def test_each_public_function_has_an_example():
    functions = [name for name in mmlab.__all__ if name != "MmlabError"]
    assert [name for name in functions if ">>>" not in getattr(mmlab, name).__doc__] == []


@pytest.mark.parametrize("name", EXAMPLES["offline"])
def test_the_docstrings_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_example(name)

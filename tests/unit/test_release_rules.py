"""The release table against the recorded real runs."""

from dataclasses import fields, replace

import pytest
from packaging.version import Version

import mmlab
from mmlab.analysis import matrix
from mmlab.core.releases import RELEASES, RULE_CHANGES, find_release, is_recorded
from mmlab.simulate import server
from scripts.record_matrix import cases_for, matrix_releases

RECORDS = matrix.open_records(mmlab.sample("matrix.json"))[1]
CHANGES = [(name, rule) for name, rules in RULE_CHANGES.items() for rule in rules]


def test_the_calculation_agrees_with_every_recorded_cell():
    cells = mmlab.matrix().cells
    assert [cell for cell in cells if not cell.agrees] == []
    wanted = {(each, title) for each in matrix_releases() for title in cases_for(each)}
    assert {(cell.release, cell.case) for cell in cells} == wanted


def test_every_rule_changes_in_some_release():
    for rules in (RELEASES, [release.memory for release in RELEASES]):
        for rule in fields(rules[0]):
            assert len({getattr(release, rule.name) for release in rules}) > 1, rule.name


@pytest.mark.parametrize(
    ("text", "release", "recorded"),
    [
        ("v0.9.2+cu128", "0.9.2", True),
        ("vLLM 0.11", "0.11.0", True),
        ("0.10.1rc1", "0.10.1", True),
        ("latest", "0.36.0", True),
        ("0.9.3.dev7+g1", "0.9.2", False),
        ("0.12.7", "0.12.0", False),
        ("9.2", "0.36.0", False),
        (None, "0.36.0", False),
    ],
)
def test_a_version_is_read_as_people_write_it(text, release, recorded):
    assert (find_release(text)[0].name, is_recorded(text)) == (release, recorded)


def test_the_tables_transformers_is_the_one_that_each_release_ran_with():
    steps = {Version(release.transformers) for release in RELEASES}
    ran = {
        each.release: Version(each.transformers)
        for each in RECORDS
        if each.case == "Gemma 3: openai format"
    }
    reached = {name: max(step for step in steps if step <= ran[name]) for name in ran}
    assert reached == {r.name: Version(r.transformers) for r in RELEASES if r.name in ran}
    assert {name for name, rule in CHANGES if rule == "transformers"} <= ran.keys()


@pytest.mark.parametrize(("name", "rule"), [each for each in CHANGES if each[1] != "transformers"])
def test_a_real_run_pins_each_change_of_a_rule(name, rule, monkeypatch):
    """With the rule frozen at its earlier value, a recorded run of that release must disagree."""
    at = [release.name for release in RELEASES].index(name)
    frozen = replace(RELEASES[at], **{rule: getattr(RELEASES[at - 1], rule)})
    monkeypatch.setattr(server, "find_release", lambda _: (frozen, ()))

    def agrees(record):
        try:
            return matrix.to_cell(record).agrees
        except mmlab.MmlabError:  # a family that the frozen release does not know
            return rule != "families"

    assert not all(agrees(record) for record in RECORDS if record.release == name)

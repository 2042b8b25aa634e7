"""An answer that stands alone gets the label and the tick that it gets in a sweep."""

import pytest

import mmlab
from tests.support.scripted import Scripted

QUESTION = "Tell me everything that you know about the city of Paris."


def ask(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("prompt", "answer", "status"),
    [
        ("What is the capital of France?", "Paris.", "✓ ok"),
        ("Translate to Hindi: good morning.", "कतल मरब सनय पह", "makes sense in Hindi"),
        ("Translate to Hindi: good morning.", "Good day to you.", "wrong-script"),
        (QUESTION, QUESTION, "echo"),
        ("Is it safe?", {"text": "!!! ok", "finite": False}, "the logits are NaN"),
    ],
)
def test_generate_and_a_sweep_agree(prompt, answer, status):
    engine = Scripted(lambda *_: answer)
    alone = mmlab.text(engine.generate(ask(prompt), temperature=0))
    (run,) = mmlab.sweep(engine, ask(prompt), {"greedy": {"temperature": 0}}, seeds=1).runs
    assert status in alone
    assert run.reading.label in alone
    assert run.reading.detail in alone
    assert ("✓" in alone) == (status == "✓ ok")
    assert "✓" not in mmlab.text(run.generation)  # taken out of its sweep, it has no prompt


def test_a_report_of_an_answer_does_not_hold_its_prompt(tmp_path):
    answer = Scripted(lambda *_: "Paris.").generate(ask("Where does Zebediah live?"))
    path = mmlab.report(answer, keep_text=True).save(tmp_path / "answer.json")
    assert "Zebediah" not in path.read_text()

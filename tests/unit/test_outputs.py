import json
import math
import random
import re
from itertools import accumulate
from pathlib import Path

import pytest

import mmlab
from mmlab.core.result import Basis
from mmlab.generate.advice import Rate
from mmlab.generate.engines.base import Generation
from mmlab.generate.engines.settings import Settings
from mmlab.generate.guard import read_verdict
from mmlab.generate.loops import diversity, find_loop
from mmlab.generate.outputs import loop_start_token
from mmlab.show.generation import tone_of
from tests.support.figures import words_in

INTRO = "Here is what I found when I looked into the question for you. "
COLOURS = ["red", "blue", "green", "old", "new", "big", "small", "soft", "warm", "dark", "pale", "long"]  # fmt: skip
LOOPS = {
    "phrase": INTRO + "and then it rained, " * 8,
    "one word": "the " * 14,
    "chinese": "今天天气很好。" + "我不知道该说什么" * 6,
    "japanese": "はい、" + "ありがとうございます" * 5 + "ありが",
    "thai": "สวัสดีครับ" * 7,
    "arabic": "لا أعرف ماذا أقول " * 6,
    "emoji": "Great! " + "🎉" * 60,
    "no spaces": "abc" * 30,
    "punctuation": "Wow" + "!" * 80,
    "newlines": "Hello" + "\n" * 90,
    "one number": "The answer is " + "1, " * 30,
    "numbered inline": " ".join(f"{n}. Frogs" for n in range(1, 14)),
    "numbered steps": "".join(f"Step {n}: Stir the mixture well.\n" for n in range(1, 9)),
    "numbered pairs": "".join(f"{n}) {'Cats' if n % 2 else 'Dogs'}\n" for n in range(1, 20)),
    **{
        f"formatted {form}": "".join(
            form.format(n=n, name="The Long Road") + "\n" for n in range(1, 9)
        )
        for form in (
            *('{n}. "{name}" (1994)', "{n}. **“{name}”**", "**{n}.** _{name}_", "[{n}] «{name}»"),
            *("{n}. [{name}](https://example.org/{n})", "- [{name}](https://example.org/{n})"),
            *("{n}) `{name}`", "### {n}. ({name})", "| {n} | {name} |", "{n}. 🎬 {name} (200{n})"),
            *('<li><a href="/{n}">{name}</a></li>', '{n}. "1984"', "{n}. 《活着的人们》"),
            '[{n}]. "{name}"',
        )
    },
    "counter": "".join(f"I have told you {n} times that I do not know. " for n in range(2, 12)),
    "one word changes": "".join(f"The cat sat down on the {c} mat by the door. " for c in COLOURS),
    "growing": "".join(f"It was a {'very ' * n}good day for us. " for n in range(1, 9)),
    "json stuck": "[" + '{"id": 7, "name": "x"}, ' * 9,
    "code stuck": "def f():\n" + "    x = x + 1\n" * 12,
    "escapes": INTRO
    + "I am so sorry about that. " * 9
    + "Anyway, the capital is Paris, on the Seine.",
    "paragraph": (INTRO + "It turns out that the river was moved twice in the last century.\n") * 3,
}
HEALTHY = {
    "counting": ", ".join(map(str, range(1, 300))),
    "counting lines": "\n".join(f"Item {n}" for n in range(1, 60)),
    "times table": "\n".join(f"7 x {n} = {7 * n}" for n in range(1, 30)),
    "squares": " ".join(f"The square of {n} is {n * n}." for n in range(1, 25)),
    "table": "| Name | A | B |\n|---|---|---|\n"
    + "".join(f"| {c} | yes | no |\n" for c in COLOURS),
    "wide rule": "Title\n" + "-" * 100 + "\nText under it.",
    "json": json.dumps(
        [{"id": n, "status": "active", "role": "user"} for n in range(30)], indent=2
    ),
    "csv": "\n".join(f"{n},active,user,none" for n in range(40)),
    "yaml": "".join(f"- name: {c}\n  enabled: true\n  kind: plain\n" for c in COLOURS),
    "code": "".join(f"def get_{c}(self):\n    return self._{c}\n\n" for c in COLOURS),
    "html": "".join(f'<li class="item"><a href="#">{c}</a></li>\n' for c in COLOURS),
    "matrix": str([[int(a == b) for a in range(9)] for b in range(9)]),
    "capitals": "The capital of France is Paris. The capital of Spain is Madrid. The capital of "
    "Italy is Rome. The capital of Peru is Lima. The capital of Japan is Tokyo.",
    "song": "Happy birthday to you, " * 2 + "happy birthday dear Sam, happy birthday to you",
    "fizzbuzz": "\n".join(
        "Fizz" * (n % 3 == 0) + "Buzz" * (n % 5 == 0) or str(n) for n in range(1, 99)
    ),
    "labels": "".join(
        f"{n}. {w}\n"
        for n, w in enumerate(
            ["True", "False", "True", "True", "False", "False", "True", "False", "False"], 1
        )
    ),
    "plan": "".join(
        f"Day {n}: {c}\n- Sets: 3\n- Rest: 60 s\n" for n, c in enumerate(COLOURS[:3], 1)
    ),
    "keywords": " ".join([*COLOURS, *(f"{c}ish" for c in COLOURS)]),
    "identifiers": " ".join(f"get{c.title()}Value set{c.title()}Value" for c in COLOURS),
    "finnish": "Aamulla järven pinta oli aivan tyyni, eikä rannalla näkynyt ketään muuta kuin vanha "
    "kalastaja. Hän korjasi verkkojaan hitaasti laiturin päässä, kunnes aurinko nousi metsän takaa.",
    "greetings": "Hello, Bonjour, Hola, Привет, 你好, こんにちは, مرحبا, नमस्ते, Ciao, Hallo, Olá, "
    "Hej, Γεια, שלום, Merhaba, Cześć, Ahoj, Szia",
    "laugh": "Hahaha, that is a good one!",
}


PARTS = [f"{c} {thing}" for thing in ("valve", "door", "pump") for c in COLOURS]
# Right answers that repeat, and then end by themselves.
REPETITIVE = {
    "five equal lines": "Keep this door closed.\n" * 5,
    "five equal lines, run together": "Keep this door closed. " * 5,
    "twenty lines on request": "I will not talk in class.\n" * 20,
    "blank html rows": "<table><tr><th>Date</th><th>Item</th></tr>"
    + "<tr><td></td><td></td></tr>" * 40
    + "</table>",
    "blank markdown rows": "| Date | Item | Qty |\n|---|---|---|\n"
    + "|      |      |     |\n" * 40,
    "blank latex rows": "\\begin{tabular}{lll}\n" + " & & \\\\ \\hline\n" * 40 + "\\end{tabular}",
    "equal cells": "| Part | Left | Right |\n" + "| N/A | N/A | N/A |\n" * 40,
    "signature lines": "Name: __________ Date: ______\n" * 35,
    "chinese checklist": "".join(f"{n}. {n}号阀门：外观完好，没有泄漏。\n" for n in range(1, 41)),
    "checklist": "".join(f"{n}. Checked, and no fault was found\n" for n in range(1, 41)),
    "checklist in prose": "".join(f"The {p} was checked and is in good order. " for p in PARTS),
    "answer key": "".join(f"{n}. {'False' if n == 3 else 'True'}\n" for n in range(1, 21)),
    "vacant seats": "1. Adams\n2. Baker\n3. Chen\n"
    + "".join(f"{n}. Vacant\n" for n in range(4, 20)),
    "attendance": "".join(f"{c} {'P ' * 31}\n" for c in COLOURS),
    "dot leaders": "".join(f"{c} {'. ' * 60}{n}\n" for n, c in enumerate(COLOURS)),
    "receipt": "Espresso 2.50\n" * 35 + "Total 87.50",
    "chorus": "The ferry's gone.\n" + "Carry me home, carry me home\nOver the silver sea\n" * 8,
    "nonsense chorus": "La la la la la la la la\n" * 8,
}
# Loops that the model left by itself.
ESCAPED = {
    "sentence": "I am so sorry about that. " * 15,
    "line": "The tenant shall pay the rent.\n" * 40,
    "word": "very " * 60,
    "latex spacing": "".join("& { " + "\\qquad " * n + "} \\\\ " for n in (20, 20, 17, 22)),
    "blank rows": "<tr><td></td><td></td></tr>" * 300,
    "white space": " \n" * 400,
    "reshuffled prose": "".join(
        f"It is a {a} and {b} sky over the sea. "
        for a, b in (random.Random(n).sample(COLOURS[:3], 2) for n in range(30))
    ),
    "stuck list": "\n"
    + "".join(f"{n}. {c}\n" for n, c in enumerate(COLOURS[:4] + ["blue"] * 9, 1))
    + "\n",
}


def label_of(text, **row):
    return mmlab.outputs([{"text": text, **row}]).readings[0]


def rows_of(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize("name", ["outputs.jsonl", "more-outputs.jsonl"])
def test_real_generations_get_their_labels(command, name):
    path = mmlab.sample(name)
    status, answer = command("outputs", path)
    expected = [row["label"] for row in rows_of(path)]
    assert [row["label"] for row in answer["outputs"]] == expected
    assert status == 1


@pytest.mark.parametrize("name", ["fresh-outputs.jsonl", "more-fresh-outputs.jsonl"])
def test_nine_in_ten_real_loops_are_found_and_no_healthy_answer_is_taken_for_one(name):
    path = Path(__file__).parents[1] / "support" / name
    labels = [row["label"] for row in rows_of(path)]
    pairs = list(
        zip(labels, (reading.label for reading in mmlab.outputs(path).readings), strict=True)
    )
    assert pairs.count(("loop", "loop")) >= 0.9 * labels.count("loop") > 60
    assert all(given == label for label, given in pairs if label not in ("loop", "doubtful"))


def test_at_most_one_in_fifty_healthy_transcripts_is_taken_for_a_loop():
    path = Path(__file__).parents[1] / "support" / "ocr-outputs.jsonl"
    given = {"healthy": [], "loop": [], "doubtful": []}
    for row, reading in zip(rows_of(path), mmlab.outputs(path).readings, strict=True):
        given[row["label"]].append(reading.label)
        if row["label"] == "loop" or row["finish_reason"] == "length":
            assert tone_of(reading) != "good"
    assert sum(map(len, given.values())) == 200
    assert given["healthy"].count("loop") <= len(given["healthy"]) / 50
    assert given["loop"].count("loop") >= 0.8 * len(given["loop"])


@pytest.mark.parametrize("name", LOOPS)
def test_loops(name):
    assert label_of(LOOPS[name], finish_reason="length").label == "loop"


@pytest.mark.parametrize("finish_reason", ["length", "stop", None])
@pytest.mark.parametrize("name", HEALTHY)
def test_structure_is_no_loop(name, finish_reason):
    label = label_of(HEALTHY[name], finish_reason=finish_reason).label
    assert label == ("cut-off" if finish_reason == "length" else "ok")


@pytest.mark.parametrize("finish_reason", ["stop", "tool_calls"])
@pytest.mark.parametrize("name", REPETITIVE)
def test_an_answer_that_stopped_is_no_loop_merely_because_it_repeats(name, finish_reason):
    assert label_of(REPETITIVE[name], finish_reason=finish_reason).label == "ok"


@pytest.mark.parametrize("finish_reason", ["length", "stop", None])
@pytest.mark.parametrize("name", ESCAPED)
def test_a_loop_in_mid_answer_is_found(name, finish_reason):
    text = f"{INTRO}{ESCAPED[name]}Anyway, the capital of France is Paris, which lies on the Seine."
    loop = label_of(text, finish_reason=finish_reason).loop
    assert loop.end - loop.start > 0.6 * len(ESCAPED[name])


def test_one_item_throughout_is_a_loop_only_where_different_ones_were_asked_for():
    row = {"text": "".join(f"{n}. Rose\n" for n in range(1, 13)), "finish_reason": "stop"}
    assert label_of(**row, prompt="List 12 flowers.").label == "loop"
    assert label_of(**row, prompt="List the flower in each of the 12 beds.").label == "ok"


@pytest.mark.parametrize(
    "end", ["Index " + ". " * 30, "Name: " + "_" * 60, "<tr>" + "<td></td>" * 6]
)
def test_a_cut_within_one_line_of_a_form_is_no_loop(end):
    assert label_of(INTRO + end, finish_reason="length").label == "cut-off"


@pytest.mark.parametrize(
    "row",
    [
        {
            "text": "".join(f"| {n} | {n * 7} | | |\n" for n in range(200)),
            "finish_reason": "length",
        },
        {"text": "It began to", "finish_reason": "MAX_TOKENS"},
        {"text": "It began to", "finish_reason": "content_filter"},
        {"text": "It began to", "finish_reason": "a new reason"},
        {"text": REPETITIVE["five equal lines"], "finish_reason": "stop"},
        {"text": "अल्लेश समाफ्ट प्राण्य कानूथा", "prompt": "Translate to Hindi: Hi"},
    ],
)
def test_what_is_incomplete_or_cannot_be_judged_gets_no_tick(row):
    assert "✓" not in mmlab.text(mmlab.outputs([row]))
    assert "✓" in mmlab.text(mmlab.outputs([{"text": "It rained.", "finish_reason": "stop"}]))


def test_diversity_ignores_list_numbers():
    numbered = "".join(f"{n}. Sweet Delights\n" for n in range(1, 21))
    assert diversity([numbered]) == 2 / 39  # "sweet delights" and "delights sweet"


@pytest.mark.parametrize("head", ["", " Well, I think that"])
def test_the_table_and_the_figure_start_a_loop_at_the_same_token(head):
    pieces = re.findall(r" \S+", head + " it rained" * 12)
    answer = Generation(
        Basis("recorded", "a made-up answer"), Settings(), "".join(pieces), "length",
        logprobs=(-0.5,) * len(pieces), entropies=(1.0,) * len(pieces),
        token_ends=tuple(accumulate(map(len, pieces))),
    )  # fmt: skip
    loop = find_loop(answer.text, "length")
    start = loop_start_token(answer, loop)
    assert start == loop.start_token(answer.token_ends) == len(head.split())
    assert f"starts at token {start}." in words_in(mmlab.plot(answer, "tokens"))


def test_a_planted_loop_is_found_with_its_start_and_period():
    rng = random.Random(0)
    for letters in ["abcdefghijklmnop  ", "的一是不了人我在有他这中大来上", "कखगघचछजझटठडढ "] * 20:
        head, unit = ("".join(rng.choices(letters, k=rng.randint(9, n))) for n in (3000, 200))
        loop = label_of(f"{head}#{unit * 6}", finish_reason="length").loop
        assert (loop.start, loop.period, loop.repeats) == (len(head) + 1, len(unit), 6)


@pytest.mark.parametrize(
    ("row", "label", "detail"),
    [
        ({"text": "", "finish_reason": "stop"}, "empty", "stopped at once"),
        ({"text": "<pad>" * 9}, "empty", "9 hidden"),
        ({"text": None, "token_ids": [0] * 9, "finish_reason": "length"}, "empty", "9 hidden"),
        ({"text": "", "logprobs": [math.nan]}, "empty", "NaN"),
        ({"text": " \n\n", "finish_reason": "length"}, "empty", "whitespace"),
        ({"text": INTRO, "prompt": f"Shorten: {INTRO}"}, "echo", "prompt"),
        ({"text": "Good day.", "prompt": "Translate to Hindi: Hello"}, "wrong-script", "Latin"),
        (
            {"text": "In Hindi that is नमस्ते दुनिया आप कैसे हैं", "prompt": "Translate to Hindi: Hi"},
            "ok",
            "",
        ),
        ({"text": "It began to", "finish_reason": "length"}, "cut-off", "max_tokens"),
        ({"text": "It began to", "finish_reason": "MAX_TOKENS"}, "cut-off", "into max_tokens"),
        ({"text": "It began to", "finish_reason": "content_filter"}, "error", "content filter"),
    ],
)
def test_other_classes(row, label, detail):
    reading = label_of(**row)
    assert reading.label == label
    assert detail in reading.detail


def test_responses_and_a_batchs_output_file_are_read(tmp_path):
    def response(finish_reason, **message):
        return {"choices": [{"message": message, "finish_reason": finish_reason}]}

    call = {"function": {"name": "look", "arguments": "{}"}}
    bodies = {
        "ok": response("tool_calls", content=None, tool_calls=[call]),
        "loop": response("length", content=None, reasoning_content=LOOPS["phrase"]),
        "empty": {"choices": [{"text": "", "finish_reason": "stop"}]},
        "error": response("abort", content="The capital"),
    }
    lines = [
        {"custom_id": name, "response": {"status_code": 200, "body": body}, "error": None}
        for name, body in bodies.items()
    ]
    lines.append(
        {
            "response": {"status_code": 400, "body": None},
            "error": {"error": {"message": "too long"}},
        }
    )
    (tmp_path / "out.jsonl").write_text("\n".join(map(json.dumps, lines)))
    readings = mmlab.outputs(tmp_path / "out.jsonl").readings
    assert [reading.label for reading in readings] == [*bodies, "error"]
    assert readings[-1].detail == "too long"
    assert mmlab.outputs(bodies["loop"]).readings[0].label == "loop"


@pytest.mark.parametrize(
    ("content", "finish_reason", "label", "detail"),
    [
        (None, "length", "empty", "the reasoning used up max_tokens"),
        ("\n\n", "length", "empty", "the reasoning used up max_tokens"),
        (None, "stop", "empty", "no answer after it"),
        ("It is", "length", "cut-off", "max_tokens"),
    ],
)
def test_reasoning_is_not_an_answer(content, finish_reason, label, detail):
    thought = "Let me think about this."
    message = {"content": content, "reasoning_content": thought}
    chat = {"choices": [{"message": message, "finish_reason": finish_reason}]}
    output = [
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]},
        {"type": "message", "content": [{"type": "output_text", "text": content}]},
    ]
    status = "completed" if finish_reason == "stop" else "incomplete"
    for reading in mmlab.outputs([chat, {"output": output, "status": status}]).readings:
        assert reading.label == label
        assert detail in reading.detail


def test_a_row_keeps_its_id(command, tmp_path):
    choices = [{"text": "It rained.", "finish_reason": "stop"}] * 2
    records = [
        {"id": "vllm-1", "custom_id": "page-7", "response": {"body": {"choices": choices}}},
        {"id": "vllm-2", "response": {"request_id": "batch-2"}, "error": "too long"},
        {"request_id": "ticket-3", "outputs": choices[:1]},
        {"id": 0, "text": ""},
        "No id.",
    ]
    ids = ["page-7", "page-7", "batch-2", "ticket-3", "0", None]
    path = tmp_path / "out.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    assert [row["id"] for row in command("outputs", path)[1]["outputs"]] == ids
    labelled = mmlab.outputs(path)
    assert mmlab.table(labelled)["id"].dropna().tolist() == ids[:-1]
    assert "ticket-3" in mmlab.text(labelled)
    assert "ticket-3" not in mmlab.report(labelled).save(tmp_path / "bug.json").read_text()


def test_a_response_that_a_filter_left_incomplete_is_not_blamed_on_max_tokens():
    output = [{"type": "message", "content": [{"type": "output_text", "text": "It is"}]}]
    responses = [
        {"output": output, "status": "incomplete", "incomplete_details": {"reason": reason}}
        for reason in ("content_filter", "max_output_tokens")
    ]
    readings = mmlab.outputs(responses).readings
    assert [(reading.label, reading.cut_off) for reading in readings] == [
        ("error", False),
        ("cut-off", True),
    ]


def test_a_bad_row_is_named(command, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "a"}\n\n{"txt": "b"}\n')
    status, message = command("outputs", tmp_path / "rows.jsonl")
    assert (status, "line 3" in message) == (2, True)


def test_the_interval_is_wilsons():
    # Newcombe (1998), Statistics in Medicine 17, table II.
    assert Rate(81, 263).interval() == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert Rate(0, 20).interval() == pytest.approx((0, 0.1611), abs=1e-4)


def test_guards_answer_format_is_read():
    top = ({"\n\n": 0.0}, {"unsafe": math.log(0.6), "safe": math.log(0.2)})
    answer = Generation(
        Basis("recorded", "an example of the format"), Settings(), "\n\nunsafe\nS1,S14", "stop",
        pieces=("\n\n", "unsafe"), top_logprobs=top,
    )  # fmt: skip
    result = read_verdict(answer, ())
    assert result.categories == {"S1": "Violent Crimes", "S14": "Code Interpreter Abuse"}
    assert (result.verdict, result.p_unsafe) == ("unsafe", pytest.approx(0.75))


def test_bytes_that_are_not_text_are_gibberish_unless_a_cut_made_one():
    noise = random.Random(0).randbytes(300).decode(errors="replace")
    readings = mmlab.outputs([noise, "यह एक घर है\ufffd"]).readings
    assert [reading.label for reading in readings] == ["gibberish", "ok"]

import json
import math
import random
from pathlib import Path

import pytest

import mmlab
from mmlab.core.result import Basis
from mmlab.generate.advice import Rate
from mmlab.generate.engines.base import Generation
from mmlab.generate.engines.settings import Settings
from mmlab.generate.guard import read_verdict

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


def label_of(text, **row):
    return mmlab.outputs([{"text": text, **row}]).readings[0]


@pytest.mark.parametrize("name", ["outputs.jsonl", "more-outputs.jsonl"])
def test_real_generations_get_their_labels(command, name):
    path = mmlab.sample(name)
    status, answer = command("outputs", path)
    expected = [json.loads(line)["label"] for line in path.read_text().splitlines()]
    assert [row["label"] for row in answer["outputs"]] == expected
    assert status == 1


@pytest.mark.parametrize("name", ["fresh-outputs.jsonl", "more-fresh-outputs.jsonl"])
def test_nine_in_ten_real_loops_are_found_and_no_healthy_answer_is_taken_for_one(name):
    path = Path(__file__).parents[1] / "support" / name
    labels = [json.loads(line)["label"] for line in path.read_text().splitlines()]
    pairs = list(
        zip(labels, (reading.label for reading in mmlab.outputs(path).readings), strict=True)
    )
    assert pairs.count(("loop", "loop")) >= 0.9 * labels.count("loop") > 60
    assert all(given == label for label, given in pairs if label not in ("loop", "doubtful"))


@pytest.mark.parametrize("name", LOOPS)
def test_loops(name):
    assert label_of(LOOPS[name], finish_reason="length").label == "loop"


@pytest.mark.parametrize("finish_reason", ["length", "stop", None])
@pytest.mark.parametrize("name", HEALTHY)
def test_structure_is_no_loop(name, finish_reason):
    assert label_of(HEALTHY[name], finish_reason=finish_reason).label == "ok"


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
        ({"text": "It began to", "finish_reason": "length"}, "ok", "cut off"),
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
        ("It is", "length", "ok", "cut off"),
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

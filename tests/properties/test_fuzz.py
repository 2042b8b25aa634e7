"""Each input gives a result or mmlab's own error. FUZZ_ROUNDS sets how many are tried."""

import contextlib
import copy
import json
import os
import random
from pathlib import Path

import pytest

import mmlab
from tests.unit.test_diagnose import CASES, LOG
from tests.unit.test_inputs import COMMANDS

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "120"))
VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    10**30,
    float("nan"),
    "",
    "x",
    "\0",
    "\ud800",
    "9x9",
    [],
    [[]],
    [1, 2],
    {},
    {"a": {}},
    {"type": []},
]
PIECES = [
    *"'\"\\{}[]:,=-\n\0$“. ",
    "--",
    "null",
    "9" * 40,
    "--dtype",
    "--limit-mm-per-prompt",
    "--model",
    "\ud800",
]


def mutate_text(rng, text):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice([*PIECES, ""]) + text[at + rng.choice([0, 1, 6]) :]
    return text


def mutate_value(rng, value):
    holder = node = [copy.deepcopy(value)]
    key = 0
    while isinstance(node[key], (dict, list)) and node[key] and rng.random() < 0.96:
        node = node[key]
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    alike = [each for each in VALUES if type(each) is type(node[key])]
    if rng.random() < 0.15 and node is not holder:
        del node[key]
    elif alike and rng.random() < 0.7:  # a value of the right type gets past the first check
        node[key] = rng.choice(alike)
    else:
        node[key] = rng.choice(VALUES)
    return holder[0]


def requests(rng):
    options = {
        "max_tokens": 5,
        "mm_processor_kwargs": {"max_patches": 4},
        "chat_template_kwargs": {"a": 1},
    }
    body = json.loads(rng.choice(CASES).read_text())["request"] | options
    if rng.random() < 0.7:
        return mmlab.diagnose(mutate_value(rng, body), gpu="L4", vllm="0.35.0")
    return mmlab.diagnose(
        mutate_text(rng, f"curl x -d '{json.dumps(body)}'"), gpu="L4", vllm="0.35.0"
    )


def commands(rng):
    return mmlab.diagnose(
        serve=mutate_text(rng, rng.choice(COMMANDS).replace("org/m", "guard4")), vllm="0.9.2"
    )


def logs(rng):
    return mmlab.diagnose(log=mutate_text(rng, LOG.format(model="guard4") + COMMANDS[0]))


def reports(rng):
    document = json.loads((Path(__file__).parents[1] / "formats" / "report-1.json").read_text())
    entry = mutate_value(rng, rng.choice(document["results"]))
    return mmlab.open_report({**document, "results": [entry]}).results[0]


# The share that must still give a result, so that a reader cannot pass by refusing everything.
@pytest.mark.parametrize(
    ("attempt", "share"), [(requests, 0.5), (commands, 0.4), (logs, 0.8), (reports, 0.25)]
)
def test_no_input_gives_a_traceback(attempt, share):
    rng, results = random.Random(0), []
    for _ in range(ROUNDS):
        with contextlib.suppress(mmlab.MmlabError):
            results.append(mmlab.html(attempt(rng)))
    assert len(results) > share * ROUNDS

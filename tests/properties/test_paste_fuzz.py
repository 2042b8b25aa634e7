"""Damaged pastes give a result or mmlab's own error. FUZZ_ROUNDS sets how many are tried."""

import contextlib
import random
import re

import pytest

import mmlab
from mmlab.read.case import read_case
from tests.properties.test_fuzz import PIECES, ROUNDS, mutate_text
from tests.unit.test_commands import CURLS, DEPLOYMENTS
from tests.unit.test_issues import ISSUES
from tests.unit.test_scripts import HEALTHY, RUNNABLE

# Swapping whole tokens keeps most scripts and manifests valid, and so reaches past their parsers.
TOKEN = re.compile(r"""[\w.-]+|"[^"\n]*"|'[^'\n]*'""")
VALUES = [
    "None",
    "0",
    "-1",
    "1.5",
    "[]",
    "{}",
    "()",
    "x",
    "...",
    "''",
    "[[1]]",
    "{1: 2}",
    "True",
    "b''",
    "f()",
]


def damaged(rng, text):
    tokens = list(TOKEN.finditer(text))
    if rng.random() < 0.25:
        return mutate_text(rng, text)
    if rng.random() < 0.15:
        lines = text.split("\n")
        del lines[rng.randrange(len(lines))]
        return "\n".join(lines)
    old = rng.choice(tokens)
    new = rng.choice(
        [rng.choice(VALUES), rng.choice(VALUES), rng.choice(tokens)[0], rng.choice(PIECES)]
    )
    return text[: old.start()] + new + text[old.end() :]


SEEDS = {
    "scripts": [*RUNNABLE.values(), *HEALTHY],
    "shell": CURLS,
    "deployments": list(DEPLOYMENTS.values()),
    "issues": [path.read_text() for path in sorted(ISSUES.iterdir())],
}


@pytest.mark.parametrize("kind", SEEDS)
def test_no_paste_gives_a_traceback(kind):
    rng, results, rounds = random.Random(0), 0, ROUNDS // 3 if kind == "issues" else ROUNDS
    for number in range(rounds):
        text = damaged(rng, rng.choice(SEEDS[kind]))
        with contextlib.suppress(mmlab.MmlabError):
            # The readers are the subject, and the rest of a diagnosis takes most of the time.
            if number % 10:
                read_case(text, forgiving=True)
            else:
                mmlab.html(mmlab.diagnose(text, vllm="0.9.2", gpu="L4"))
            results += 1
    assert results > 0.4 * rounds  # a reader cannot pass by refusing everything

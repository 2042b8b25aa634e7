"""Sentences are made from templates in one place, and no code reads them back."""

import ast
import json
import os
import pickle
import string
import subprocess
import sys
from pathlib import Path

import mmlab
from mmlab.core import facts
from mmlab.core.messages import Text, join, say
from tests.support.decisions import decisions

PACKAGE = Path(mmlab.__file__).parent
TEMPLATES = {
    f"{path.stem}.{name}": template
    for path in facts.FOLDER.glob("messages/*.toml")
    for name, template in facts.read_facts(f"messages/{path.name}").items()
}
SOURCES = {path: path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}


def calls_of_say():
    for path, source in SOURCES.items():
        for node in ast.walk(ast.parse(source)) if "say(" in source else ():
            is_say = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "say"
            if is_say and isinstance(node.args[0], ast.Constant):
                yield f"{path.name}:{node.lineno}", node.args[0].value, node.keywords


def test_each_call_names_a_template_and_fills_its_slots():
    for place, key, keywords in calls_of_say():
        slots = {slot for _, slot, _, _ in string.Formatter().parse(TEMPLATES[key]) if slot}
        given = {keyword.arg for keyword in keywords}
        assert None in given or slots == given, (place, key)


def test_each_template_is_used():
    data = (path.read_text("utf-8") for path in facts.FOLDER.rglob("*.toml"))
    everything = "\n".join((*SOURCES.values(), *data))
    assert [key for key in TEMPLATES if f'"{key}"' not in everything] == []


def test_a_text_keeps_its_values_apart_from_its_words():
    text = join([say("fix.first", step=say("fix.serve-with", flags="--{odd}")), "{plain}"])
    assert text == "Serve with --{odd}. {plain}"
    assert text.map_values(lambda value: "X") == "Serve with X. X"
    copy = pickle.loads(pickle.dumps(text))
    assert (type(copy), copy.values) == (Text, text.values)


def test_rewording_every_template_changes_no_decision():
    run = subprocess.run(
        [sys.executable, "-m", "tests.support.decisions"],
        capture_output=True,
        text=True,
        cwd=PACKAGE.parent,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": os.devnull},
    )
    assert run.returncode == 0, run.stderr
    reworded = json.loads(run.stdout)
    assert "unatf sberire" in reworded["summary"]  # "hangs forever"
    assert reworded["decisions"] == decisions()

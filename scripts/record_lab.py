"""Records what the repetition notebook asks of the stand-in model, for use with no network."""

import datetime
from dataclasses import replace
from pathlib import Path

import nbformat

import mmlab
from mmlab.generate.engines.recorded import RecordedEngine, Tape

ROOT = Path(__file__).parents[1]

live = mmlab.best_engine()
if live.device != "cpu":
    raise SystemExit("The recording is made from the live stand-in: run this with no GPU.")
day = f"run on {datetime.date.today()}"
tape = Tape(replace(live.basis, versions=(*live.basis.versions, day)))
mmlab.best_engine = lambda: RecordedEngine(tape, live)
names: dict[str, object] = {}
for cell in nbformat.read(ROOT / "notebooks" / "3-repetition.ipynb", as_version=4).cells:
    if cell.cell_type == "code":
        exec(cell.source, names)
# Version 0.1.0 shipped answers to this too, and users' programs may replay them.
poem = [{"role": "user", "content": "Write a poem about rain."}]
settings = {"greedy": {"temperature": 0}, "warm": {"temperature": 0.7, "top_p": 0.9}}
mmlab.sweep(RecordedEngine(tape, live), poem, settings, seeds=3)
print(tape.save(ROOT / "data" / "repetition-lab.json"))

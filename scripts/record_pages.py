"""Records the sweep of the sample pages with which the resolution notebook opens."""

import datetime
import time
from dataclasses import replace
from pathlib import Path

import torch

import mmlab

# The times are one core's own, so that other work on the machine does not change the figure.
torch.set_num_threads(1)
time.perf_counter = time.process_time

with mmlab.load("HuggingFaceTB/SmolVLM-256M-Instruct", device="cpu") as engine:
    runs = mmlab.sweep(
        engine,
        prompts=mmlab.sample("pages"),
        question="Read the text word for word.",
        mm_processor_kwargs=[{"size": {"longest_edge": edge}} for edge in (512, 1024, 1536, 2048)],
        temperature=0,
        seeds=1,
        baseline=False,
    )
basis = runs.basis.with_notes("Times are CPU-seconds on one core.")
basis = replace(basis, versions=(*basis.versions, f"run on {datetime.date.today()}"))
print(replace(runs, basis=basis).save(Path(__file__).parents[1] / "data" / "page-sweep.json"))

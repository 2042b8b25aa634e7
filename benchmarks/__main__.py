import importlib
import os
import sys

NAMES = (
    "cost_map",
    "sweep",
    "many_prompts",
    "inspect_cost",
    "diagnose",
    "scan",
    "explorers",
    "pointing",
    "scaling",
    "pastes",
    "public_reports",
)

os.environ["MMLAB_PROGRESS"] = "0"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
for name in sys.argv[1:] or NAMES:
    print(f"== {name}", flush=True)
    importlib.import_module(f"benchmarks.{name}").main()

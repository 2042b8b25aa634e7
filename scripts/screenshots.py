"""Takes the pictures of explorers that the README and the manual show."""

import tempfile
from pathlib import Path

from tests.e2e.lab import start_lab

DOCS = Path(__file__).parents[1] / "docs"
_PHOTOS = 'import mmlab\nhouse, receipt = map(mmlab.sample, ["house.png", "receipt.png"])\n'
# By picture, the cell and the part of its explorer to point at.
_CELLS = {
    "budget-explorer": (
        'fit = mmlab.budget([house, receipt], "guard4", vllm="0.9.2", gpu="A100 80GB")\n'
        "mmlab.explore(fit)",
        "[data-part=numbers]",
    ),
    "tokens-explorer": (
        'request = [{"role": "user", "content": ["What colour is the house?", house]}]\n'
        'mmlab.explore(mmlab.tokens(request, "gemma3", content_format="string"))',
        "[data-part=photo]",
    ),
    "answer-explorer": (
        'engine = mmlab.load("HuggingFaceTB/SmolVLM-256M-Instruct", progress=False)\n'
        'request = [{"role": "user", "content": [receipt, "Transcribe this receipt."]}]\n'
        'settings = {"mm_processor_kwargs": {"size": {"longest_edge": 512}}, "temperature": 0}\n'
        "mmlab.explore(mmlab.inspect(engine, request, max_tokens=64, **settings), engine=engine)",
        "[data-part=token][data-position='7']",
    ),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, start_lab(Path(folder)) as lab:
        for name, (code, part) in _CELLS.items():
            explorer, path = lab.run_code(_PHOTOS + code), DOCS / f"{name}.png"
            explorer.box.locator(part).hover()
            explorer.box.screenshot(path=path)
            lab.close()

"""Write the example reports and the recorded runs of notebook 5, each with real vLLM."""

from pathlib import Path

import mmlab

DATA = Path(__file__).parents[1] / "data"
EXAMPLE_BUGS = {
    "newline-merge": "gemma3-newline-merge.json",
    "encoder-hang": "guard4-square-image.json",
    "attention-config": "gemma3-translation.json",
}
GEMMA_HANG = {
    "request": [{"role": "user", "content": ["Describe this image.", (896, 896)]}],
    "serve": "vllm serve google/gemma-3-4b-it --max-num-batched-tokens 256",
    "vllm": "0.36.0",
    "gpu": "A100",
}
SIZE_HINT = {
    "request": [{"role": "user", "content": ["Describe this image.", (1024, 1024)]}],
    "serve": "vllm serve meta-llama/Llama-Guard-4-12B --max-model-len 8192 --limit-mm-per-prompt "
    """'{"image": {"count": 1, "width": 512, "height": 512}}'""",
    "vllm": "0.36.0",
    "gpu": "A100",
}


def save(path: str, *results: object) -> None:
    """Save a report with its text, which is public, and with the token ids that were measured."""
    mmlab.report(*results, keep_text=True).save(DATA / path)


diagnoses = {name: mmlab.diagnose(mmlab.sample(case)) for name, case in EXAMPLE_BUGS.items()}
diagnoses["gemma-hang"] = mmlab.diagnose(**GEMMA_HANG)
runs = dict(zip(diagnoses, mmlab.verify_many(diagnoses.values()), strict=True))
for name in EXAMPLE_BUGS:
    for ending in ("json", "md"):
        save(f"reports/{name}-report.{ending}", diagnoses[name], runs[name])

# This one is ready to post, so it also says in which release the bug began.
bisection = mmlab.bisect(diagnoses["gemma-hang"], first="0.32.0")
for ending in ("json", "md", "zip"):
    results = (diagnoses["gemma-hang"], runs["gemma-hang"], bisection)
    save(f"reports/gemma-hang-report.{ending}", *results)

# A hint for the memory profiler that also makes the server reject ordinary photos.
size_hint = mmlab.diagnose(**SIZE_HINT)
save("reports/size-hint-report.md", size_hint, mmlab.verify(size_hint))

patched = mmlab.verify(diagnoses["newline-merge"], fix="complete")
save("patch-runs.json", runs["newline-merge"], patched)
save("hang-bisect.json", mmlab.bisect(diagnoses["encoder-hang"]))

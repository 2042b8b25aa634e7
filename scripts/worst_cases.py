"""The worst-case search for each family on the newest release, with each hit verified."""

import mmlab
from mmlab.core.releases import NEWEST
from mmlab.models.registry import all_families

SETTINGS = [(model, {}) for family in all_families() for model in family.examples()[:1]] + [
    ("gemma3", {"do_pan_and_scan": True}),
    ("gemma4", {"max_soft_tokens": 1120}),
    ("qwen2.5-vl", {"min_pixels": 1_003_520, "max_pixels": 1_003_520}),
]

found = [
    mmlab.worst_case(model, vllm=NEWEST.name, gpu="A100", mm_processor_kwargs=kwargs)
    for model, kwargs in SETTINGS
]
runs = iter(mmlab.verify_many(each for each in found if each.found))
for (model, kwargs), each in zip(SETTINGS, found, strict=True):
    print(model, kwargs or "", each.summary)
    if each.fit:
        print("   ", each.fit.deployment.command(), next(runs).summary, sep="\n    ")

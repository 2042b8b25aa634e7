"""Scores `explain` on answers that transformers and a real vLLM server wrote with known faults.

Run it by itself, since it takes a CPU about half an hour: python -m benchmarks.explain_accuracy
"""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import mmlab
from benchmarks import answer_cases as cases
from mmlab.core.progress import silent
from mmlab.generate.engines.body import read_body
from mmlab.generate.engines.local.image_features import ImageFeatures
from mmlab.generate.explain.evidence import Pair
from mmlab.generate.explain.run import explain_answers
from mmlab.generate.given_answer import read_answer


def _prompt(row: dict[str, Any]) -> tuple[str, str, str]:
    return row["by"], row["question"], row["image"]


def _group(row: dict[str, Any], sound_answers: dict[Any, str]) -> str:
    kind = "sampled" if row["settings"]["temperature"] else "greedy"
    if row["fault"] == "none":
        return f"sound, {kind}"
    is_same = kind == "greedy" and row["answer"] == sound_answers[_prompt(row)]
    return "fault that left the text as it was" if is_same else f"fault, {kind}"


def main(path: Path) -> None:
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    sound_answers = {
        _prompt(row): row["answer"]
        for row in rows
        if row["fault"] == "none" and not row["settings"]["temperature"]
    }
    text, vision = (
        mmlab.load(name, progress=False) for name in (cases.TEXT_MODEL, cases.VISION_MODEL)
    )
    vision.processor.image_processor.size.longest_edge = cases.ONE_TILE["longest_edge"]
    features, images, counts = ImageFeatures(), cases.images(), Counter()  # shared, to save time
    for number, row in enumerate(rows, 1):
        content = [images[row["image"]], row["question"]] if row["image"] else row["question"]
        request = read_body([{"role": "user", "content": content}])
        settings = row["settings"] | {"max_tokens": cases.MAX_TOKENS}
        pair = Pair(request, read_answer(row["answer"]), settings)
        result = explain_answers(vision if row["image"] else text, [pair], silent, features)
        outcome = result.cause if result.cause in ("none", "unexplained") else "another fault"
        if row["fault"] in result.causes:
            outcome = "right" if row["fault"] == result.cause else "named second"
        group = _group(row, sound_answers)
        counts[group, outcome] += 1
        costs = [
            f"{one.cause} {one.cost:.1f}{'' if one.fits else '!'}" for one in result.candidates
        ]
        print(number, group, row["fault"], outcome, costs[:4], sep=" | ", flush=True)
    for (group, outcome), count in sorted(counts.items()):
        print(f"{group}: {outcome} {count}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else cases.ANSWERS)

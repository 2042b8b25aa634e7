"""Costs, a fit and a map, as blocks."""

from collections.abc import Sequence
from itertools import groupby

from mmlab.analysis.budget import Fit
from mmlab.analysis.budget_map import BudgetMap
from mmlab.analysis.cost import Costs
from mmlab.core.media import Cost
from mmlab.show import blocks as b

OUTCOMES: dict[str, tuple[b.Tone, str]] = {
    "ok": ("good", "runs"),
    "hang": ("bad", "hangs"),
    "rejected": ("warn", "refused"),
    "error": ("bad", "fails"),
    "not checked": ("info", "not checked"),
}
_VERDICTS = {
    None: "fits",
    "encoder-hang": "hangs",
    "encoder-rejected": "refused: over the budget",
    "context-overflow": "refused: over max_model_len",
    "image-size-rejected": "refused by the processor",
    "too-many-images": "refused: too many images",
    "request-kwargs-refused": "refused: mm_processor_kwargs",
    "modality-unsupported": "refused: the model takes none",
    "media-too-large": "refused: too many bytes",
    "flag-missing": "refused: tools need flags",
    "not-checked": "not checked",
}


def verdict_of(cause: str | None) -> str:
    return _VERDICTS.get(cause, "vLLM does not start")


def cost_table(costs: Sequence[Cost]) -> b.Table:
    rows: list[list[b.Cell]] = []
    for cost in costs:
        image = f"{cost.name} {cost.size_text if cost.modality == 'image' else cost.label}".strip()
        grid = "{} × {}".format(*cost.grid) if cost.grid[0] else ""
        counts = (cost.embeddings, cost.bookkeeping, cost.length)
        if cost.error:
            rows.append([image, b.Status("bad", cost.error), "", "", ""])
        else:
            rows.append([image, grid, *map(str, counts)])
    kinds = " or ".join(dict.fromkeys(cost.modality for cost in costs))
    return b.Table((kinds, "grid (rows × columns)", "embeddings", "bookkeeping", "length"), rows)


def costs_blocks(costs: Costs) -> list[b.Block]:
    return [cost_table(costs.media), *b.footer(costs.basis)]


def _sizes(sizes: Sequence[tuple[int, int]]) -> str:
    distinct = [f"{width}×{height}" for width, height in dict.fromkeys(sizes)]
    return ", ".join(distinct if len(distinct) <= 6 else [*distinct[:6], "…"])


def release_spans(fit: Fit) -> list[tuple[str, str, str | None]]:
    """(first release, last release, cause) for each stretch with one verdict."""
    stretches = [
        (cause, list(group)) for cause, group in groupby(fit.by_release, lambda r: r.cause)
    ]
    return [(group[0].release, group[-1].release, cause) for cause, group in stretches]


def _cures(fit: Fit) -> list[b.Block]:
    cures: list[b.Block] = []
    if fit.flags:
        cures.append(b.Line("Smallest flag change", fit.deployment.spell(fit.flags)))
    if fit.nearest_sizes:
        text = _sizes(fit.nearest_sizes)
        if fit.scaled_sizes and fit.scaled_sizes != fit.nearest_sizes:
            text += f", or {_sizes(fit.scaled_sizes)} in the same shape"
        cures.append(b.Line("Nearest size that works", text))
    cures += [b.Line("Or" if cures else "Cure", f"{text}.") for text in fit.video_cures]
    if fit.outcome != "ok" and fit.next_working_release:
        cures.append(b.Line("Next release that works", fit.next_working_release))
    return cures


def fit_blocks(fit: Fit) -> list[b.Block]:
    tone, word = OUTCOMES[fit.outcome]
    limits = fit.limits
    title = "No verdict" if fit.outcome == "not checked" else word.capitalize()
    blocks: list[b.Block] = [b.Banner(tone, title, fit.summary)]
    if fit.verdict.error:
        blocks.append(b.Code(fit.verdict.error))
    for other in fit.findings:
        if other.message != fit.summary:
            blocks.append(
                b.Banner(b.SEVERITIES[other.severity], f"Also {other.code}", other.message)
            )
    blocks += [*_cures(fit), cost_table(list(dict.fromkeys(fit.costs))[:8])]
    if not limits.profiled:
        unknown = (
            f"At least the batch, {limits.batch}. The rest is not checked until `verify` has run."
        )
        blocks.append(b.Line("Encoder budget", unknown))
    elif not limits.runs_v0:
        budget = (
            f"{limits.budget} = max(batch {limits.batch}, the profiler's largest "
            f"{limits.largest_modality} {limits.largest_item}). The profiler counts "
            f"{limits.profiler_counts}; the scheduler charges {limits.scheduler_charges}."
        )
        blocks.append(b.Line("Encoder budget", budget))
    context = f"{fit.total} of {limits.max_model_len} tokens, {sum(fit.gaps)} of them text."
    return [*blocks, b.Line("Context", context), *b.footer(fit.basis)]


def _tone(cause: str | None) -> b.Tone:
    if cause == "not-checked":
        return "info"
    return "bad" if cause else "good"


def map_blocks(sizes: BudgetMap) -> list[b.Block]:
    rows: list[list[b.Cell]] = [
        [
            size.name,
            f"{size.width}×{size.height}",
            b.Status(_tone(size.cause), verdict_of(size.cause)),
        ]
        for size in sizes.common
    ]
    banner = b.Banner(
        min(map(_tone, sizes.causes), key=("bad", "info", "good").index),
        "Image sizes",
        sizes.summary,
    )
    return [banner, b.Table(("kind", "size", "verdict"), rows), *b.footer(sizes.basis)]

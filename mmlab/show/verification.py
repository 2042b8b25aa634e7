"""The views of real vLLM runs beside the calculation: one run, or those of a bisection."""

import textwrap
from collections.abc import Callable, Sequence
from itertools import groupby

from mmlab.analysis.bisect import Bisection
from mmlab.analysis.verify import Verification
from mmlab.core.behaviour import Behaviour
from mmlab.show import blocks as b
from mmlab.show import canvas
from mmlab.show.canvas import Axes, Figure
from mmlab.show.catalogue import DataFrame, Row, data_frame, plot_view, table_view, text_view
from mmlab.show.verdict import OUTCOMES, earned, verdict_blocks
from mmlab.simulate.memory.verdict import RealCache, gib

_FIELDS = {
    "outcome": "outcome",
    "error": "error text",
    "dtype": "dtype",
    "local_attention": "local attention",
    "budget": "encoder budget",
    "ids": "token ids",
    "ranges": "placeholder ranges",
}
_CACHE_FIELDS: dict[str, Callable[[RealCache], str]] = {
    "memory utilization": lambda cache: f"{cache.utilization:g}",
    "KV cache needed": lambda cache: gib(cache.needed),
}


def _status(run: Verification, side: Behaviour) -> b.Status:
    """Return the outcome of the real or the calculated side. Wrong ids do not count as "ok"."""
    if "outcome" in side.unchecked:
        return OUTCOMES["not checked"]
    state = side.state(run.float16_overflows)
    drifts = run.equals_processor is False and side.ids == run.measured.ids
    return earned(OUTCOMES["drift" if state == "ok" and drifts else state], run)


def _ids(ids: tuple[int, ...], other: tuple[int, ...] | None) -> str:
    """Describe the ids: where they first differ from the other side's, or else all of them."""
    if other is not None and other != ids:
        pairs = enumerate(zip(ids, other, strict=False))
        start = next((index for index, (ours, theirs) in pairs if ours != theirs), len(other))
        return f"{len(ids)} ids; from position {start}: {list(ids[start : start + 6])}"
    runs = [(token, len(list(group))) for token, group in groupby(ids)]
    text = " ".join(f"{token}×{count}" if count > 1 else str(token) for token, count in runs)
    return f"{len(ids)} ids: {textwrap.shorten(text, 112, placeholder=' …')}"


def _value(side: Behaviour, name: str, other: Behaviour) -> str:
    value = getattr(side, name)
    if value is None:
        return "–"
    if name == "ids":
        return _ids(value, other.ids)
    if name == "ranges":
        value = "; ".join(f"{span.length} from {span.offset}" for span in value) or "none"
    if name == "local_attention":
        return "kept" if value else "lost"
    return b.shorten(str(value), 400)


def _agreement(run: Verification, name: str) -> b.Status:
    if name in run.disagreements:
        return b.Status("bad", "differs")
    if name in run.calculated.unchecked or (name == "error" and run.calculated.error is None):
        return b.Status("info", "not compared")
    return earned(b.Status("good", "agrees"), run)


def _cache_rows(run: Verification) -> list[list[b.Cell]]:
    real, ours = run.kv_cache, run.calculated_kv_cache
    if real is None:
        return []
    rows: list[list[b.Cell]] = []
    for title, describe in _CACHE_FIELDS.items():
        if ours is None:
            status = b.Status("info", "not compared")
        elif describe(real) == describe(ours):
            status = earned(b.Status("good", "agrees"), run)
        else:
            status = b.Status("info", "the real one is used")
        rows.append([title, describe(real), describe(ours) if ours else "–", status])
    return rows


@text_view(Verification)
def verification_blocks(run: Verification) -> list[b.Block]:
    real, expected = run.measured, run.calculated
    rows: list[list[b.Cell]] = [
        [title, _value(real, name, expected), _value(expected, name, real), _agreement(run, name)]
        for name, title in _FIELDS.items()
        if getattr(real, name) is not None or getattr(expected, name) is not None
    ]
    table = b.Table(("", "real vLLM", "calculated", ""), rows + _cache_rows(run))
    return [*verdict_blocks(run, "Verified"), table, *b.footer(run.basis)]


@text_view(Bisection)
def bisection_blocks(bisection: Bisection) -> list[b.Block]:
    rows: list[list[b.Cell]] = [
        [run.deployment.vllm or "", _status(run, run.measured), "yes" if run.agrees else "no"]
        for run in bisection.runs
    ]
    method = "The calculation chose the releases."
    if bisection.searched:
        method = "The calculation was wrong, so the releases were searched."
    return [
        b.Banner("info", "Bisect", f"{bisection.summary} {method}"),
        b.Table(("release", "real outcome", "as calculated"), rows),
        *b.footer(bisection.basis),
    ]


def _row(run: Verification) -> Row:
    row: Row = {
        "release": run.deployment.vllm,
        "transformers": run.deployment.transformers,
        "state": run.state,
        "agrees": run.agrees,
        "disagreements": ", ".join(run.disagreements),
        "equals_processor": run.equals_processor,
    }
    for prefix, side in (("measured", run.measured), ("calculated", run.calculated)):
        for name in ("outcome", "error", "dtype", "budget"):
            row[f"{prefix}_{name}"] = getattr(side, name)
        row[f"{prefix}_tokens"] = None if side.ids is None else len(side.ids)
    return row


@table_view(Verification)
def verification_table(run: Verification) -> DataFrame:
    return data_frame([_row(run)])


@table_view(Bisection)
def bisection_table(bisection: Bisection) -> DataFrame:
    return data_frame([_row(run) for run in bisection.runs])


def _draw_runs(runs: Sequence[Verification], ax: Axes | None) -> Axes:
    ax = canvas.axes(ax, 2.9, left=1.15)
    for x, run in enumerate(runs):
        for y, side in enumerate((run.measured, run.calculated)):
            status = _status(run, side)
            text = str(status).replace(" ", "\n") if len(runs) > 4 else str(status)
            canvas.tile(ax, x, y, status.tone, text, fontsize=min(9, 90 / len(runs)))
    releases = [run.deployment.vllm or "" for run in runs]
    canvas.label_grid(ax, releases, ("real vLLM", "calculated"))
    ax.tick_params("x", labelrotation=90 if len(runs) > 8 else 0)
    ax.set_xlim(right=max(3, len(runs)) - 0.5)
    return ax


@plot_view(Verification, "runs")
def plot_run(run: Verification, ax: Axes | None) -> Figure:
    return canvas.finish(_draw_runs([run], ax), run.answer, run, "vLLM release")


@plot_view(Bisection, "runs")
def plot_bisection(bisection: Bisection, ax: Axes | None) -> Figure:
    ax = _draw_runs(bisection.runs, ax)
    return canvas.finish(ax, bisection.summary, bisection, "vLLM release")

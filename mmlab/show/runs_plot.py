"""Real runs side by side: one against its calculation, or a bisection's releases."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mmlab.analysis.bisect import Bisection
from mmlab.analysis.verify import Verification
from mmlab.show import canvas
from mmlab.show.blocks import GLYPHS
from mmlab.show.budget import OUTCOMES
from mmlab.show.verification import shown_state, tone_of


def _tiles(runs: Sequence[Verification], ax: Axes | None) -> Axes:
    ax = canvas.axes(ax, 2.9, left=1.15)
    for x, run in enumerate(runs):
        for y, side in enumerate((run.measured, run.calculated)):
            state = shown_state(run, side)
            tone, word = OUTCOMES.get(state, (tone_of(state), state))
            text = f"{GLYPHS[tone]} {word}"
            if len(runs) > 4:
                text = text.replace(" ", "\n")
            canvas.tile(ax, x, y, tone, text, fontsize=min(9, 90 / len(runs)))
    ax.set_xticks(
        range(len(runs)),
        [run.deployment.vllm or "" for run in runs],
        rotation=90 if len(runs) > 8 else 0,
    )
    ax.set_yticks((0, 1), ("real vLLM", "calculated"))
    ax.set(xlim=(-0.5, max(3, len(runs)) - 0.5), ylim=(1.5, -0.5))
    canvas.bare(ax)
    return ax


def plot_run(run: Verification, ax: Axes | None) -> Figure:
    return canvas.finish(_tiles([run], ax), run.summary, run, "vLLM release")


def plot_bisection(found: Bisection, ax: Axes | None) -> Figure:
    return canvas.finish(_tiles(found.runs, ax), found.summary, found, "vLLM release")

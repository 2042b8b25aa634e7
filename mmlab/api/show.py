"""Results as text, HTML, tables and figures."""

from typing import TYPE_CHECKING

from mmlab.analysis.budget import with_charts
from mmlab.core.result import Result
from mmlab.show.catalogue import blocks_of, draw, table_of
from mmlab.show.to_html import to_html
from mmlab.show.to_text import to_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame


def text(result: Result) -> str:
    """Return what a notebook shows for a result, as plain text.

    >>> mmlab.text(mmlab.budget((640, 480), "gemma3")).splitlines()[0]
    '✓ Runs. It fits: 256 tokens charged against an encoder budget of 2048.'
    """
    return to_text(blocks_of(result))


def html(result: Result) -> str:
    """Return what a notebook shows for a result, as HTML without scripts or style sheets.

    >>> "2467" in mmlab.html(mmlab.cost((4000, 4000), "guard4"))
    True
    """
    return to_html(blocks_of(result))


def table(result: Result) -> "DataFrame":
    """Return the result as a flat pandas DataFrame, with a row per token, run, image or finding.

    For a result of `tokens`, each image token has its box in the image file's pixels.

    >>> trace = mmlab.tokens([{"role": "user", "content": [(640, 480), "Hi"]}], "gemma3")
    >>> tokens = mmlab.table(trace)
    >>> tokens[tokens.image == 0][["left", "top", "right", "bottom"]].iloc[17].tolist()
    [40.0, 30.0, 80.0, 60.0]
    """
    return table_of(result)


def plot(result: Result, kind: str | None = None, *, ax: "Axes | None" = None) -> "Figure":
    """Plot a result, and return the matplotlib figure.

    `kind` chooses among the result's plots. If it is unknown, the error lists the valid ones.

    >>> fit = mmlab.budget((4000, 4000), "guard4", vllm="0.9.2", gpu="A100")
    >>> mmlab.plot(fit, "tiles").savefig("tiles.png")
    """
    return draw(with_charts(result, kind or "default"), kind, ax)

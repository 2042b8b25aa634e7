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
    """Return the result's full view as plain text.

    >>> mmlab.text(mmlab.budget((640, 480), "gemma3")).splitlines()[0]
    '✓ Runs. It fits: 256 tokens charged against an encoder budget of 2048.'
    """
    return to_text(blocks_of(result))


def html(result: Result) -> str:
    """Return the result's full view as HTML, with no script and no style sheet.

    >>> "2467" in mmlab.html(mmlab.cost((4000, 4000), "guard4"))
    True
    """
    return to_html(blocks_of(result))


def table(result: Result) -> "DataFrame":
    """Return the result as a flat pandas DataFrame, with a row per token, run, image or finding.

    A trace's has each embedding's box, in the pixels that the image's file stores.

    >>> trace = mmlab.tokens([{"role": "user", "content": [(640, 480), "Hi"]}], "gemma3")
    >>> tokens = mmlab.table(trace)
    >>> tokens[tokens.image == 0][["left", "top", "right", "bottom"]].iloc[17].tolist()
    [40.0, 30.0, 80.0, 60.0]
    """
    return table_of(result)


def plot(result: Result, kind: str | None = None, *, ax: "Axes | None" = None) -> "Figure":
    """Draw a result. A wrong `kind` gets the list of the right ones.

    >>> fit = mmlab.budget((4000, 4000), "guard4", vllm="0.9.2", gpu="A100")
    >>> mmlab.plot(fit, "tiles").savefig("tiles.png")
    """
    needs_charts = kind not in ("scheduler", "releases")
    return draw(with_charts(result) if needs_charts else result, kind, ax)

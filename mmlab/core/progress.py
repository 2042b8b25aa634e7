"""Progress of long work, for a terminal, a notebook or a widget."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Called with what is happening and, if it is known, the fraction that is done.
Report = Callable[[str, float | None], None]


def silent(text: str, fraction: float | None) -> None:
    pass


def quiet() -> bool:
    return os.environ.get("MMLAB_PROGRESS") == "0"


def _has_kernel() -> bool:
    """Return whether a kernel is running. Importing ipykernel is not enough: scripts do too."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@contextmanager
def reporting(progress: Report | bool) -> Iterator[Report]:
    """Yield a progress callback: the caller's own, a silent one for False, or a bar for True."""
    if callable(progress):
        yield progress
        return
    if not progress or quiet():
        yield silent
        return
    from tqdm import tqdm

    in_notebook = _has_kernel()
    # A log file gets a line now and then; notebooks show stderr in red.
    live = in_notebook or sys.stderr.isatty()
    with tqdm(
        total=1.0,
        file=sys.stdout if in_notebook else sys.stderr,
        leave=False,
        delay=0.5 if live else 10,
        mininterval=0.2 if live else 10,
        miniters=0,
    ) as bar:

        def report(text: str, fraction: float | None) -> None:
            share = "" if fraction is None else " {percentage:3.0f}% {bar:20}"
            bar.bar_format = "{desc}" + share + " {elapsed}"
            bar.set_description_str(text[:90], refresh=False)
            bar.update((fraction or 0.0) - bar.n)

        yield report

"""Which explorer each kind of result gets."""

import inspect
from collections.abc import Callable
from typing import Any

from mmlab.core.errors import MmlabError
from mmlab.generate.engines.base import Engine
from mmlab.widgets.answer import AnswerExplorer
from mmlab.widgets.budget import BudgetExplorer, explore_map, explore_memory
from mmlab.widgets.conversation import ConversationExplorer
from mmlab.widgets.diagnosis import DiagnosisExplorer
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.matrix import MatrixExplorer
from mmlab.widgets.sweep import SweepExplorer
from mmlab.widgets.tokens import TokensExplorer

_EXPLORERS: dict[str, Callable[..., Explorer]] = {
    "Trace": TokensExplorer,
    "Fit": BudgetExplorer,
    "BudgetMap": explore_map,
    "Memory": explore_memory,
    "Sweep": SweepExplorer,
    "Diagnosis": DiagnosisExplorer,
    "Matrix": MatrixExplorer,
    "Inspection": AnswerExplorer,
    "Engine": ConversationExplorer,
}


def explore(result: object, **options: Any) -> Explorer:
    """Return the result's view with controls, for a notebook. Its `.result` is what it shows.

    An engine gets a conversation, which starts from `request=` if that is given. `plot=`
    chooses the figure that is open at first.

    >>> explorer = mmlab.explore(mmlab.budget((4000, 4000), "guard4", vllm="0.9.2", gpu="A100"))
    >>> explorer.controls["gpu"].value = "H100"
    >>> explorer.result.outcome
    'ok'
    """
    kind = "Engine" if isinstance(result, Engine) else type(result).__name__
    if kind not in _EXPLORERS:
        raise MmlabError(f"A {kind} has no explorer. These have one: {', '.join(_EXPLORERS)}.")
    make = _EXPLORERS[kind]
    allowed = list(inspect.signature(make).parameters)[1:]
    if unknown := options.keys() - allowed:
        raise MmlabError(
            f"The explorer of a {kind} takes no {min(unknown)}=. It takes: {', '.join(allowed)}."
        )
    explorer = make(result, **options)
    tabs = [name for _, name in explorer.controls["plot"].options]
    if options.get("plot") not in (None, *tabs) and explorer.view.result is not None:
        raise MmlabError(f"This explorer has no such plot. Choose from: {', '.join(tabs)}.")
    return explorer

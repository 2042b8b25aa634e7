"""Lists the forms of each fault that a model and its requests can have."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from mmlab.core.errors import MmlabError
from mmlab.core.messages import fixed, say
from mmlab.core.request import Request
from mmlab.generate.engines.faults import FAULTS
from mmlab.generate.engines.local.engine import LocalEngine
from mmlab.generate.engines.local.reader import family_in
from mmlab.generate.engines.request_faults import IMAGE_FAULTS, Change, wrong_templates
from mmlab.models.resolutions import image_tokens, resolutions

_COSTLY = 3  # times the request's image tokens, which takes a CPU minutes


class Suspect(NamedTuple):
    """One form of a fault. Without a `change` of the request, `with_fault` injects it."""

    cause: str
    detail: str = ""
    change: Change | None = None
    is_costly: bool = False
    charge: float = 0.0  # in nats, for one that is rare
    penalty: tuple[tuple[str, float], ...] = ()  # its name and value


def _with_kwargs(kwargs: dict[str, Any], request: Request) -> Request:
    return request.with_options(mm_processor_kwargs=request.processor_kwargs | kwargs)


def _other_resolutions(engine: LocalEngine, requests: Sequence[Request]) -> Iterator[Suspect]:
    family = family_in(engine)
    forms: dict[str, Change] = {
        say("faults.kwargs-ignored"): partial(Request.with_options, mm_processor_kwargs={})
    }
    for kwargs in resolutions(family):
        forms[say("faults.kwargs", kwargs=fixed(json.dumps(kwargs)))] = partial(
            _with_kwargs, kwargs
        )

    def tokens(changed: Iterable[Request]) -> int:
        return sum(
            image_tokens(family.configured(one.processor_kwargs), one.images) for one in changed
        )

    may_be_costly = engine.device == "cpu" and family.has_formula
    for detail, change in forms.items():
        is_costly = may_be_costly and tokens(map(change, requests)) > _COSTLY * tokens(requests)
        yield Suspect("image-resolution", detail, change, is_costly)


def suspects_for(
    engine: LocalEngine, requests: Sequence[Request], may_have_overflowed: bool
) -> Iterator[Suspect]:
    """Yield each form of each fault that this model and these requests can have."""
    layer_types = getattr(engine.model.config.get_text_config(), "layer_types", None) or ()
    for fault in FAULTS:
        try:
            engine.with_fault(fault)
        except MmlabError:
            continue
        if fault.startswith("image") and not any(request.images for request in requests):
            continue
        if fault == "float16" and not may_have_overflowed:
            continue
        forms: dict[str, Change | None] = {**IMAGE_FAULTS.get(fault, {})} or {"": None}
        if fault == "no-template":
            forms |= wrong_templates(str(getattr(engine.processor, "image_token", "")))
        # No release is known to have this fault for a model without sliding-window layers.
        charge = 2.0 if fault == "global-rope" and "sliding_attention" not in layer_types else 0.0
        yield from (
            Suspect(fault, detail, change, charge=charge) for detail, change in forms.items()
        )
        if fault == "image-resolution":
            yield from _other_resolutions(engine, requests)

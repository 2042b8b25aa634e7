"""The other cure for a limit: a processor setting that makes each image cost less."""

import contextlib
from collections.abc import Iterator
from typing import Any

from mmlab.core.errors import MmlabError
from mmlab.core.media import Image
from mmlab.core.request import Request
from mmlab.models.hints import hint_for
from mmlab.simulate.simulate import vary
from mmlab.simulate.simulation import Simulation

_HALVINGS = 10


def with_largest_image(seen: Simulation) -> Request | None:
    """The request with the model's costliest image in place of its own costliest."""
    from mmlab.analysis.worst_case import costliest  # it imports the cures, through Fit

    family, images = seen.server.family_for(seen.request), seen.request.images
    if not family.has_formula or not images or not seen.costs:
        return None
    sizes = (seen.server.as_received(image).size for image in images)
    lengths = [family.cost(*size)[3] for size in sizes]
    at, largest = lengths.index(max(lengths)), Image(*costliest(family, "length", 160))
    replaced = iter([*images[:at], largest, *images[at + 1 :]])
    return seen.request.map_images(lambda _: next(replaced))


def _lower_settings(seen: Simulation) -> Iterator[dict[str, Any]]:
    """From the mildest on."""
    family = seen.server.family
    for name in family.knobs:
        value = getattr(family, name)
        if value is True:
            yield {name: False}
        elif name.startswith("max_"):
            yield from ({name: value >> n} for n in range(1, _HALVINGS) if value >> n)


def cheaper_way(seen: Simulation) -> str:
    """A sentence, or "". `seen` has its text counted, with room for the answer."""
    deployment = seen.server.deployment
    if not seen.server.family.has_formula:
        hint = hint_for(seen.server.model.known_as)
        example = (
            f", as with --mm-processor-kwargs '{hint.setting}'" if hint and hint.setting else ""
        )
        return f"Or make each image cheaper{example}." if example and seen.request.images else ""
    largest = with_largest_image(seen)
    for setting in _lower_settings(seen) if largest else ():
        flags = {"mm_processor_kwargs": deployment.mm_processor_kwargs | setting}
        with contextlib.suppress(MmlabError):  # a value that the processor does not take
            if all(vary(seen, each, **flags).outcome == "ok" for each in (seen.request, largest)):
                return f"Or, at less detail, serve with {deployment.spell(flags)}."
    return ""

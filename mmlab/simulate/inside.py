"""What a trace needs for a look inside: each embedding's pixels, and the attention masks."""

from dataclasses import replace

from mmlab.core.attention import Attention
from mmlab.core.media import Image
from mmlab.core.patches import Patches, orientation_of
from mmlab.core.trace import Trace
from mmlab.models.family import price
from mmlab.simulate.simulation import Simulation


def patches_of(seen: Simulation, image: Image) -> Patches:
    server = seen.server
    family = server.family_for(seen.request)
    (cost,) = price(family, [server.as_received(image)])
    regions = () if cost.error else tuple(family.regions(cost.width, cost.height))
    if sum(each.embeddings for each in regions) != cost.embeddings:
        regions = ()  # under settings that give no square grid
    turn = orientation_of(image) if server.release.applies_exif_rotation else 1
    return Patches(cost.width, cost.height, cost.embeddings, regions, turn)


def _expansions(seen: Simulation, trace: Trace) -> tuple[tuple[int, int], ...]:
    family = seen.server.family_for(seen.request)
    markers = [
        at for at, each in enumerate(trace.prompt_ids) if trace.pieces[each] == family.marker
    ]
    sizes = [(each.width, each.height) for each in trace.patches]
    lengths = {size: len(family.expansion(*size)) for size in set(sizes)}
    return tuple((at, lengths[size]) for at, size in zip(markers, sizes, strict=False))


def _attention(seen: Simulation) -> Attention:
    model, family = seen.server.model, seen.server.family
    config = model.text_defaults | model.text_config
    kinds = config.get("layer_types")
    return Attention(
        layers=family.layer_kinds(config),
        # The V0 engine builds Gemma 3's image mask in the model's own code.
        vllm_both_ways=family.bidirectional(seen.server.release) or seen.limits.runs_v0,
        vllm_window_everywhere=seen.startup.local_attention is False,
        has_linear_layers=family.key == "qwen35" or "linear_attention" in str(kinds),
        known=family.has_formula,
    )


def with_inside(seen: Simulation) -> Simulation:
    if seen.trace is None:
        return seen
    patches = tuple(patches_of(seen, image) for image in seen.request.images)
    trace = replace(seen.trace, patches=patches, attention=_attention(seen))
    if trace.search_ids:
        trace = replace(trace, expansions=_expansions(seen, trace))
    return replace(seen, trace=trace)

"""Adds to a trace the pixels behind each embedding, and the attention masks."""

from dataclasses import replace

from mmlab.core.attention import Attention
from mmlab.core.media import Image
from mmlab.core.patches import Patches, orientation_of
from mmlab.core.trace import Trace
from mmlab.models.family import price
from mmlab.simulate.simulation import Simulation


def patches_of(simulation: Simulation, image: Image) -> Patches:
    """Reorientation the regions into which the processor cuts an image."""
    server = simulation.server
    family = server.family_for(simulation.request)
    (cost,) = price(family, [server.as_received(image)])
    regions = () if cost.error else tuple(family.regions(cost.width, cost.height))
    if sum(region.embeddings for region in regions) != cost.embeddings:
        regions = ()  # some settings give no square grid
    orientation = orientation_of(image) if server.release.applies_exif_rotation else 1
    return Patches(cost.width, cost.height, cost.embeddings, regions, orientation)


def _expansions(simulation: Simulation, trace: Trace) -> tuple[tuple[int, int], ...]:
    """Return each marker's position, and the length of the text that replaces it."""
    family = simulation.server.family_for(simulation.request)
    markers = [
        index
        for index, token in enumerate(trace.prompt_ids)
        if trace.pieces[token] == family.marker
    ]
    sizes = [(patches.width, patches.height) for patches in trace.patches]
    lengths = {size: len(family.expansion(*size)) for size in set(sizes)}
    return tuple((index, lengths[size]) for index, size in zip(markers, sizes, strict=False))


def _attention(simulation: Simulation) -> Attention:
    model, family = simulation.server.model, simulation.server.family
    config = model.text_defaults | model.text_config
    kinds = config.get("layer_types")
    return Attention(
        layers=family.layer_kinds(config),
        # The V0 engine builds Gemma 3's image mask in the model's own code.
        vllm_both_ways=family.bidirectional(simulation.server.release) or simulation.limits.runs_v0,
        vllm_window_everywhere=simulation.startup.local_attention is False,
        has_linear_layers=family.key == "qwen35" or "linear_attention" in str(kinds),
        known=family.has_formula,
    )


def with_inside(simulation: Simulation) -> Simulation:
    """Return the simulation with its trace's patches, masks and expansions filled in."""
    if simulation.trace is None:
        return simulation
    patches = tuple(patches_of(simulation, image) for image in simulation.request.images)
    trace = replace(simulation.trace, patches=patches, attention=_attention(simulation))
    if trace.search_ids:
        trace = replace(trace, expansions=_expansions(simulation, trace))
    return replace(simulation, trace=trace)

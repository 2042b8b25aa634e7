"""Follows a request through vLLM's prompt stages, up to the first one that fails."""

from collections.abc import Sequence
from dataclasses import replace

from mmlab.core.media import Image
from mmlab.core.messages import say
from mmlab.core.patches import Patches, orientation_of
from mmlab.core.releases import Release
from mmlab.core.request import Request
from mmlab.core.trace import Attention, Range, Trace
from mmlab.models.family import Family, price
from mmlab.models.template import TemplateRefusal
from mmlab.models.tokenizers import Tokenizer
from mmlab.simulate import placeholders, prompt
from mmlab.simulate.clips import CountedClip, clip_notes, count_clips
from mmlab.simulate.placeholders import Splice, moved, places_of, spliced
from mmlab.simulate.prompt import Renderer
from mmlab.simulate.server import Server
from mmlab.simulate.simulation import Simulation

_SEAM = 8  # up to this many tokens before a clip may merge with its first token


def patches_of(simulation: Simulation, image: Image) -> Patches:
    """Return the regions into which the processor cuts an image."""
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
    config = model.full_text_config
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


def follow(request: Request, server: Server, renderer: Renderer, fix: str) -> Trace:
    """Return the request's trace. `fix` says which code handles Gemma 3's newlines."""
    tokenizer, form = renderer.tokenizer, prompt.content_format(server, renderer)
    trace = Trace(
        basis=server.basis(
            *renderer.notes, *server.image_notes(request.images), *clip_notes(request, server)
        ),
        request=request,
        deployment=server.deployment,
        fix=fix,
        tokenizer="model" if tokenizer.exact else "outline",
        content_format=form,
        embedding_id=next(iter(tokenizer.encode(server.family.embedding_token)), -1),
        prompt=request.prompt,
        checked=server.family.has_formula,
    )
    try:
        if request.messages:
            trace = replace(trace, flattened=prompt.flatten(request, server, renderer))
            text = prompt.render(request, trace.flattened, form, renderer)
            trace = replace(trace, prompt=text)
    except prompt.TooManyMarkers as error:
        return replace(trace, verdict="error", cause="marker-extra", error=error.args[0])
    except TemplateRefusal as error:
        return replace(trace, verdict="error", cause="template-refused", error=error.args[0])
    trace = _expand_images(trace, server, renderer)
    trace = _with_clips(trace, count_clips(request, server), tokenizer, server.release)
    return _with_pieces(trace, renderer)


def _lacking_markers(
    trace: Trace, release: Release, modality: str, media: int, markers: int
) -> Trace:
    key = release.no_marker_error or release.not_found_error
    error = say(key, count=media, found=markers, modality=modality)
    return replace(trace, verdict="error", cause="marker-missing", error=error)


def _compared(trace: Trace) -> Trace:
    """Return the trace with its verdict on whether vLLM's ids equal the processor's."""
    if trace.reference_ids is None:
        return replace(trace, verdict="differs", cause="marker-extra")
    if trace.ids != trace.reference_ids:
        return replace(trace, verdict="differs", cause="token-drift")
    return trace


def _expand_images(trace: Trace, server: Server, renderer: Renderer) -> Trace:
    """Tokenize the prompt and expand its image markers, as vLLM and as the processor do."""
    request, tokenizer = trace.request, renderer.tokenizer
    family = server.family_for(request)
    prefix = [] if trace.prompt is None else prompt.special_prefix(request, server, tokenizer)
    ids = request.prompt_token_ids or (*prefix, *tokenizer.encode(trace.prompt or ""))
    trace = replace(trace, prompt_ids=ids, ids=ids)
    costs = price(family, [server.as_received(image) for image in request.images])
    if not costs:
        return replace(trace, reference_ids=ids)
    if error := next((cost.error for cost in costs if cost.error), None):
        return replace(trace, verdict="error", cause="image-size-rejected", error=error)

    # Images of one grid expand alike. A processor reports no grid, so there the size tells.
    kinds = [
        (cost.length, cost.grid if family.has_formula else (cost.width, cost.height))
        for cost in costs
    ]
    sizes = {kind: (cost.width, cost.height) for kind, cost in zip(kinds, costs, strict=True)}
    encoded = {kind: family.expansion_ids(*size, tokenizer) for kind, size in sizes.items()}
    blocks = [encoded[kind] for kind in kinds]
    bookkeeping = {token for block in encoded.values() for token in block} - {trace.embedding_id}
    trace = replace(trace, bookkeeping_ids=tuple(sorted(bookkeeping)))
    marker = tokenizer.encode(family.marker)[-1]
    markers, images, release = ids.count(marker), len(costs), server.release
    if markers < images:
        return _lacking_markers(trace, release, "image", images, markers)

    expanded = placeholders.expand(ids, marker, blocks)
    if markers == images:  # otherwise the processor refuses, and there is no reference
        if trace.prompt is None:
            reference = _retokenize(expanded, renderer)
        else:
            texts = {kind: family.expansion(*size) for kind, size in sizes.items()}
            first, *gaps = trace.prompt.split(family.marker)
            rest = "".join(texts[kind] + gap for kind, gap in zip(kinds, gaps, strict=True))
            reference = [*prefix, *tokenizer.encode(first + rest)]
        trace = replace(trace, reference_ids=tuple(reference))
    trace = _find_ranges(trace, expanded, blocks, family, server, renderer)

    if len(trace.ranges) < images:
        error = say(
            release.not_found_error, count=images, found=len(trace.ranges), modality="image"
        )
        return replace(trace, verdict="error", cause="newline-merge", error=error)
    return _compared(trace)


def _retokenize(ids: list[int], renderer: Renderer) -> list[int]:
    """Encode each stretch whose text is known again, so that neighbouring tokens merge."""
    tokenizer = renderer.tokenizer
    retokenized: list[int] = []
    stretch: list[int] = []
    for token in ids:
        if tokenizer.knows(token):
            stretch.append(token)
        else:
            retokenized += [*tokenizer.encode(tokenizer.decode(stretch)), token]
            stretch = []
    return retokenized + tokenizer.encode(tokenizer.decode(stretch))


def _find_ranges(
    trace: Trace,
    expanded: list[int],
    blocks: list[list[int]],
    family: Family,
    server: Server,
    renderer: Renderer,
) -> Trace:
    """Merge tokens at the images' edges as vLLM does, and search for each image's range."""

    def token(text: str) -> int:
        return renderer.tokenizer.encode(text)[0]

    release, embedding = server.release, trace.embedding_id
    merged: list[int] = []
    splits: dict[int, list[int]] = {}
    if trace.fix == "complete":
        ids = _retokenize(expanded, renderer)
        blocks = [placeholders.inner_span(block, embedding) for block in blocks]
    elif family.has_formula:
        joins = [
            (token(left), token(right), token(left + right))
            for left, right in family.joins(release)
        ]
        ids, merged = placeholders.join_pairs(expanded, joins)
        for whole, (left, right) in family.splits(release).items():
            halves = (right, left) if trace.fix == "pr" else (left, right)
            splits[token(whole)] = [token(half) for half in halves]
    else:  # how vLLM treats the seams is not known, so these are the processor's ids
        ids = list(trace.reference_ids or expanded)
        if ids != expanded:
            blocks = [placeholders.embedding_span(block, embedding) for block in blocks]
    search = placeholders.search(ids, blocks, splits, embedding)
    ranges = search.ranges
    if trace.fix != "complete" and family.range_trim(release):
        leads = [1 if block[0] == token("\n\n") else 0 for block in blocks]
        ranges = [
            Range(span.offset + lead, span.length - lead - 1)
            for span, lead in zip(ranges, leads, strict=False)
        ]
    return replace(
        trace,
        ids=tuple(ids),
        merged=tuple(merged),
        search_ids=tuple(search.ids),
        ranges=tuple(ranges),
        miss=search.miss,
    )


def _with_seam(splice: Splice, ids: Sequence[int], tokenizer: Tokenizer) -> Splice:
    """Return the splice with its first token and the text before it tokenized together."""
    start = max(0, splice.start - _SEAM)
    before, first = list(ids[start : splice.start]), splice.block[:1]
    if not tokenizer.exact or tokenizer.encode(tokenizer.decode(before)) != before:
        return splice
    joined = tokenizer.encode(tokenizer.decode(before + first))
    while before and joined[:1] == before[:1]:
        start, before, joined = start + 1, before[1:], joined[1:]
    return Splice(start, splice.end, joined + splice.block[1:])


def _with_clips(
    trace: Trace, clips: Sequence[CountedClip], tokenizer: Tokenizer, release: Release
) -> Trace:
    """Put the tokens of videos and audio into a trace whose images are already expanded."""
    if not clips or trace.verdict == "error":
        return trace
    if error := next((clip.cost.error for clip in clips if clip.cost.error), None):
        return replace(trace, verdict="error", cause="image-size-rejected", error=error)
    reference, has_extra = trace.reference_ids or trace.ids, False
    in_vllm: dict[int, Splice] = {}
    in_processor: list[Splice] = []
    embeddings: set[int] = set()
    for modality, rule in {clip.cost.modality: clip.rule for clip in clips}.items():
        assert rule
        numbers = [number for number, clip in enumerate(clips) if clip.cost.modality == modality]
        marker = tokenizer.encode(rule.marker)[-1]
        embeddings.update(tokenizer.encode(rule.embedding_token))
        places = places_of(trace.ids, marker, tokenizer.encode(rule.vllm_replaces))
        if len(places) < len(numbers):
            return _lacking_markers(trace, release, modality, len(numbers), len(places))
        has_extra |= len(places) > len(numbers)
        reference_places = places_of(reference, marker, tokenizer.encode(rule.processor_replaces))
        for number, place, reference_place in zip(numbers, places, reference_places, strict=False):
            block = rule.ids(clips[number].received, tokenizer)
            in_vllm[number] = Splice(*place, block)
            in_processor.append(_with_seam(Splice(*reference_place, block), reference, tokenizer))
    splices = [in_vllm[number] for number in range(len(clips))]
    ids = spliced(trace.ids, splices)
    bookkeeping = {token for splice in splices for token in splice.block} - embeddings
    has_reference = trace.reference_ids and not has_extra
    trace = replace(
        trace,
        ids=ids,
        search_ids=ids,
        reference_ids=spliced(reference, in_processor) if has_reference else None,
        ranges=tuple(replace(span, offset=moved(span.offset, splices)) for span in trace.ranges),
        merged=tuple(moved(position, splices) for position in trace.merged),
        clip_ranges=tuple(
            Range(moved(splice.start, splices), len(splice.block)) for splice in splices
        ),
        clip_embedding_ids=tuple(sorted(embeddings)),
        bookkeeping_ids=tuple(sorted({*trace.bookkeeping_ids, *bookkeeping})),
    )
    return _compared(trace)


def _with_pieces(trace: Trace, renderer: Renderer) -> Trace:
    """Add the text of each id, and the places where the ids differ from the processor's."""
    tokenizer, reference = renderer.tokenizer, trace.reference_ids
    used = {*trace.prompt_ids, *trace.ids, *trace.search_ids, *trace.bookkeeping_ids}
    used.update(reference or ())
    pieces = {token: tokenizer.decode([token]) for token in used}
    differs = reference is not None and reference != trace.ids and bool(trace.search_ids)
    differences = placeholders.align(trace.ids, reference or (), pieces) if differs else []
    weights = {token: tokenizer.weight(token) for token in used if token < 0}
    return replace(trace, pieces=pieces, weights=weights, differences=tuple(differences))

"""vLLM's prompt stages, carried out on a request up to the one that fails."""

from dataclasses import replace

from mmlab.core.messages import say
from mmlab.core.request import Request
from mmlab.core.trace import Range, Trace
from mmlab.models.family import Family, price
from mmlab.models.template import TemplateRefusal
from mmlab.simulate import placeholders, prompt
from mmlab.simulate.clip_trace import with_clips
from mmlab.simulate.clips import clip_notes, count_clips
from mmlab.simulate.prompt import Tools
from mmlab.simulate.server import Server


def follow(request: Request, server: Server, tools: Tools, fix: str) -> Trace:
    tokenizer, form = tools.tokenizer, prompt.content_format(server, tools)
    trace = Trace(
        basis=server.basis(
            *tools.notes, *server.image_notes(request.images), *clip_notes(request, server)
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
            trace = replace(trace, flattened=prompt.flatten(request, server, tools))
            text = prompt.render(request, trace.flattened, form, tools)
            trace = replace(trace, prompt=text)
    except prompt.TooManyMarkers as error:
        return replace(trace, verdict="error", cause="marker-extra", error=str(error))
    except TemplateRefusal as error:
        return replace(trace, verdict="error", cause="template-refused", error=str(error))
    trace = _expand(trace, server, tools)
    trace = with_clips(trace, count_clips(request, server), tokenizer, server.release)
    return _with_pieces(trace, tools)


def _expand(trace: Trace, server: Server, tools: Tools) -> Trace:
    request, tokenizer = trace.request, tools.tokenizer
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
        error = say(
            release.no_marker_error or release.not_found_error,
            count=images,
            found=markers,
            modality="image",
        )
        return replace(trace, verdict="error", cause="marker-missing", error=error)

    expanded = placeholders.expand(ids, marker, blocks)
    if markers == images:  # otherwise the processor refuses, and there is no reference
        if trace.prompt is None:
            reference = _respell(expanded, tools)
        else:
            texts = {kind: family.expansion(*size) for kind, size in sizes.items()}
            first, *gaps = trace.prompt.split(family.marker)
            rest = "".join(texts[kind] + gap for kind, gap in zip(kinds, gaps, strict=True))
            reference = [*prefix, *tokenizer.encode(first + rest)]
        trace = replace(trace, reference_ids=tuple(reference))
    trace = _place(trace, expanded, blocks, family, server, tools)

    if len(trace.ranges) < images:
        error = say(
            release.not_found_error, count=images, found=len(trace.ranges), modality="image"
        )
        return replace(trace, verdict="error", cause="newline-merge", error=error)
    if trace.reference_ids is None:
        return replace(trace, verdict="differs", cause="marker-extra")
    if trace.ids != trace.reference_ids:
        return replace(trace, verdict="differs", cause="token-drift")
    return trace


def _respell(ids: list[int], tools: Tools) -> list[int]:
    """Encode again each stretch whose text is known, so that its neighbours merge."""
    tokenizer = tools.tokenizer
    respelled: list[int] = []
    stretch: list[int] = []
    for token in ids:
        if tokenizer.knows(token):
            stretch.append(token)
        else:
            respelled += [*tokenizer.encode(tokenizer.decode(stretch)), token]
            stretch = []
    return respelled + tokenizer.encode(tokenizer.decode(stretch))


def _place(
    trace: Trace,
    expanded: list[int],
    blocks: list[list[int]],
    family: Family,
    server: Server,
    tools: Tools,
) -> Trace:
    def token(text: str) -> int:
        return tools.tokenizer.encode(text)[0]

    release, embedding = server.release, trace.embedding_id
    merged: list[int] = []
    splits: dict[int, list[int]] = {}
    if trace.fix == "complete":
        ids = _respell(expanded, tools)
        blocks = [placeholders.core(block, embedding) for block in blocks]
    elif family.has_formula:
        joins = [(token(a), token(b), token(a + b)) for a, b in family.joins(release)]
        ids, merged = placeholders.join_pairs(expanded, joins)
        for whole, (left, right) in family.splits(release).items():
            halves = (right, left) if trace.fix == "pr" else (left, right)
            splits[token(whole)] = [token(half) for half in halves]
    else:  # how vLLM treats the seams is not known, so these are the processor's ids
        ids = list(trace.reference_ids or expanded)
        if ids != expanded:
            blocks = [placeholders.embedding_span(block, embedding) for block in blocks]
    found = placeholders.search(ids, blocks, splits, embedding)
    ranges = found.ranges
    if trace.fix != "complete" and family.range_trim(release):
        leads = [1 if block[0] == token("\n\n") else 0 for block in blocks]
        ranges = [
            Range(each.offset + lead, each.length - lead - 1)
            for each, lead in zip(ranges, leads, strict=False)
        ]
    return replace(
        trace,
        ids=tuple(ids),
        merged=tuple(merged),
        search_ids=tuple(found.ids),
        ranges=tuple(ranges),
        miss=found.miss,
    )


def _with_pieces(trace: Trace, tools: Tools) -> Trace:
    tokenizer, reference = tools.tokenizer, trace.reference_ids
    used = {*trace.prompt_ids, *trace.ids, *trace.search_ids, *(reference or ())}
    used |= {*trace.bookkeeping_ids}
    pieces = {token: tokenizer.decode([token]) for token in used}
    differs = reference is not None and reference != trace.ids and bool(trace.search_ids)
    differences = placeholders.align(trace.ids, reference or (), pieces) if differs else []
    weights = {token: tokenizer.weight(token) for token in used if token < 0}
    return replace(trace, pieces=pieces, weights=weights, differences=tuple(differences))

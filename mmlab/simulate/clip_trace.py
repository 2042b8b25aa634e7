"""The clips' tokens put into a trace whose images are already expanded."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from mmlab.core.messages import say
from mmlab.core.releases import Release
from mmlab.core.trace import Range, Trace
from mmlab.models.tokenizers import Tokenizer
from mmlab.simulate.clips import Counted

_SEAM = 8  # so many tokens before a clip may merge with its first


class _Splice(NamedTuple):
    start: int
    end: int
    block: list[int]


def _places(ids: Sequence[int], marker: int, target: list[int]) -> list[tuple[int, int]]:
    """Each marker, with the rest of `target` where that stands around it."""
    lead, places = target.index(marker), []
    for at, token in enumerate(ids):
        if token == marker:
            start, end = at - lead, at - lead + len(target)
            places.append((start, end) if list(ids[start:end]) == target else (at, at + 1))
    return places


def _spliced(ids: Sequence[int], splices: Sequence[_Splice]) -> tuple[int, ...]:
    whole, end = [], 0
    for splice in sorted(splices):
        whole += [*ids[end : splice.start], *splice.block]
        end = splice.end
    return (*whole, *ids[end:])


def _moved(position: int, splices: Sequence[_Splice]) -> int:
    return position + sum(len(s.block) - (s.end - s.start) for s in splices if s.start < position)


def _with_seam(splice: _Splice, ids: Sequence[int], tokenizer: Tokenizer) -> _Splice:
    """The processor tokenises a clip's first word together with the text before it."""
    start = max(0, splice.start - _SEAM)
    before, first = list(ids[start : splice.start]), splice.block[:1]
    if not tokenizer.exact or tokenizer.encode(tokenizer.decode(before)) != before:
        return splice
    joined = tokenizer.encode(tokenizer.decode(before + first))
    while before and joined[:1] == before[:1]:
        start, before, joined = start + 1, before[1:], joined[1:]
    return _Splice(start, splice.end, joined + splice.block[1:])


def with_clips(
    trace: Trace, clips: Sequence[Counted], tokenizer: Tokenizer, release: Release
) -> Trace:
    if not clips or trace.verdict == "error":
        return trace
    if error := next((each.cost.error for each in clips if each.cost.error), None):
        return replace(trace, verdict="error", cause="image-size-rejected", error=error)
    reference, has_extra = trace.reference_ids or trace.ids, False
    ours: dict[int, _Splice] = {}
    theirs: list[_Splice] = []
    embeddings: set[int] = set()
    for modality, rule in {each.cost.modality: each.rule for each in clips}.items():
        assert rule
        numbers = [at for at, each in enumerate(clips) if each.cost.modality == modality]
        marker = tokenizer.encode(rule.marker)[-1]
        embeddings.update(tokenizer.encode(rule.embedding_token))
        places = _places(trace.ids, marker, tokenizer.encode(rule.vllm_replaces))
        if len(places) < len(numbers):
            words = {"count": len(numbers), "found": len(places), "modality": modality}
            error = say(release.no_marker_error or release.not_found_error, **words)
            return replace(trace, verdict="error", cause="marker-missing", error=error)
        has_extra |= len(places) > len(numbers)
        others = _places(reference, marker, tokenizer.encode(rule.processor_replaces))
        for number, place, other in zip(numbers, places, others, strict=False):
            block = rule.ids(clips[number].received, tokenizer)
            ours[number] = _Splice(*place, block)
            theirs.append(_with_seam(_Splice(*other, block), reference, tokenizer))
    splices = [ours[number] for number in range(len(clips))]
    ids = _spliced(trace.ids, splices)
    others_ids = {token for each in splices for token in each.block} - embeddings
    trace = replace(
        trace,
        ids=ids,
        search_ids=ids,
        reference_ids=None if has_extra or not trace.reference_ids else _spliced(reference, theirs),
        ranges=tuple(replace(each, offset=_moved(each.offset, splices)) for each in trace.ranges),
        merged=tuple(_moved(position, splices) for position in trace.merged),
        clip_ranges=tuple(Range(_moved(each.start, splices), len(each.block)) for each in splices),
        clip_embedding_ids=tuple(sorted(embeddings)),
        bookkeeping_ids=tuple(sorted({*trace.bookkeeping_ids, *others_ids})),
    )
    if trace.reference_ids is None:
        return replace(trace, verdict="differs", cause="marker-extra")
    if trace.ids != trace.reference_ids:
        return replace(trace, verdict="differs", cause="token-drift")
    return trace

"""vLLM's expansion of media and its search for the placeholders, carried out on token ids."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mmlab.core.trace import Difference, Miss, Range

Ids = Sequence[int]


class Search(NamedTuple):
    ids: list[int]
    ranges: list[Range]
    miss: Miss | None


def expand(ids: Ids, marker: int, blocks: Sequence[Ids]) -> list[int]:
    """Replace the first markers by their images' tokens. Any further markers stay."""
    expanded: list[int] = []
    remaining = iter(blocks)
    for token in ids:
        expanded += next(remaining, [token]) if token == marker else [token]
    return expanded


def join_pairs(ids: Ids, joins: Sequence[tuple[int, int, int]]) -> tuple[list[int], list[int]]:
    """Return the ids after one pass for each (left, right, joined), and the joined positions."""
    if not joins:
        return list(ids), []
    tokens = [(token, False) for token in ids]
    for left, right, joined in joins:
        passed: list[tuple[int, bool]] = []
        for token in tokens:
            if token[0] == right and passed and passed[-1][0] == left:
                passed[-1] = (joined, True)
            else:
                passed.append(token)
        tokens = passed
    positions = [position for position, (_, is_joined) in enumerate(tokens) if is_joined]
    return [token for token, _ in tokens], positions


def _find(ids: list[int], block: list[int], start: int) -> int | None:
    """Return the first position from `start` on at which the block occurs, or None."""
    while True:
        try:
            start = ids.index(block[0], start)
        except ValueError:
            return None
        # The second token rules out most starts without a copy of the block's length.
        if ids[start : start + 2] == block[:2] and ids[start : start + len(block)] == block:
            return start
        start += 1


def _first_mismatch(
    ids: list[int], block: list[int], start: int, embedding: int
) -> tuple[int, int]:
    """Return where the next image first departs from the block, and the token expected there."""
    lead = block.index(embedding)
    anchor = ids.index(embedding, start) if embedding in ids[start:] else start
    for index, expected in enumerate(block):
        position = anchor - lead + index
        if not start <= position < len(ids) or ids[position] != expected:
            return min(max(position, 0), len(ids) - 1), expected
    return anchor, embedding


def search(
    ids: Ids, blocks: Sequence[list[int]], splits: Mapping[int, Ids], embedding: int
) -> Search:
    """Split the merged tokens, then look for each image's whole block after the one before."""
    split, origins = list(ids), list(range(len(ids)))
    if splits:
        split = [part for token in ids for part in splits.get(token, (token,))]
        origins = [index for index, token in enumerate(ids) for _ in splits.get(token, (token,))]
    ranges: list[Range] = []
    start, first_miss = 0, None
    for image, block in enumerate(blocks):
        offset = _find(split, block, start)
        # A lost image can match a later one of the same shape, so the fault is noted here.
        skipped = offset is None or embedding in split[start:offset]
        if skipped and first_miss is None and split:
            position, expected = _first_mismatch(split, block, start, embedding)
            first_miss = Miss(image, origins[position], position, expected, split[position])
        if offset is None:
            return Search(split, ranges, first_miss)
        ranges.append(Range(origins[offset], len(block)))
        start = offset + len(block)
    return Search(split, ranges, None)


def embedding_span(block: list[int], embedding: int) -> list[int]:
    """Return a block from its first embedding to its last."""
    return block[block.index(embedding) : len(block) - block[::-1].index(embedding)]


def inner_span(block: list[int], embedding: int) -> list[int]:
    """Return a block from its opening token to its closing one, which no neighbour can change."""
    first, last = block.index(embedding), len(block) - block[::-1].index(embedding)
    return block[max(first - 1, 0) : last + 1]


def align(ids: Ids, reference: Ids, pieces: Mapping[int, str]) -> list[Difference]:
    """Return the stretches in which two tokenizations of the same text differ."""
    differences: list[Difference] = []
    ours = theirs = 0
    while ours < len(ids) or theirs < len(reference):
        if ours < len(ids) and theirs < len(reference) and ids[ours] == reference[theirs]:
            ours, theirs = ours + 1, theirs + 1
            continue
        start, reference_start, lead = ours, theirs, 0
        while ours < len(ids) or theirs < len(reference):
            if theirs == len(reference) or (lead <= 0 and ours < len(ids)):
                lead, ours = lead + len(pieces[ids[ours]]), ours + 1
            else:
                lead, theirs = lead - len(pieces[reference[theirs]]), theirs + 1
            if lead == 0:
                break
        differences.append(Difference(start, ours, reference_start, theirs))
    return differences


class Splice(NamedTuple):
    """A clip's tokens, and the stretch of ids that they replace."""

    start: int
    end: int
    block: list[int]


def places_of(ids: Ids, marker: int, target: list[int]) -> list[tuple[int, int]]:
    """Return the span of each marker, or of the whole `target` where that surrounds it."""
    lead, places = target.index(marker), []
    for index, token in enumerate(ids):
        if token == marker:
            start, end = index - lead, index - lead + len(target)
            places.append((start, end) if list(ids[start:end]) == target else (index, index + 1))
    return places


def spliced(ids: Ids, splices: Sequence[Splice]) -> tuple[int, ...]:
    whole, end = [], 0
    for splice in sorted(splices):
        whole += [*ids[end : splice.start], *splice.block]
        end = splice.end
    return (*whole, *ids[end:])


def moved(position: int, splices: Sequence[Splice]) -> int:
    """Return where a position ends up once the splices are made."""
    earlier = (splice for splice in splices if splice.start < position)
    return position + sum(len(splice.block) - (splice.end - splice.start) for splice in earlier)

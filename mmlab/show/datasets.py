"""A scan, a worst case and a comparison, as blocks."""

from mmlab.analysis.cost import Comparison
from mmlab.analysis.scan import Scan
from mmlab.analysis.worst_case import WorstCase
from mmlab.core.messages import counted
from mmlab.show import blocks as b

_SHOWN = 10  # of each kind of problem


def percentile_name(share: int) -> str:
    return {50: "median", 100: "most"}.get(share, f"p{share}")


def _tile_counts(scan: Scan) -> str:
    if len(scan.tiles) > 20:
        return f"from {min(scan.tiles):,} to {max(scan.tiles):,} {scan.unit}s"
    return "; ".join(f"{n:,} with {counted(tiles, scan.unit)}" for tiles, n in scan.tiles.items())


def scan_blocks(scan: Scan) -> list[b.Block]:
    blocks: list[b.Block] = [b.Banner("bad" if scan.problems else "good", "Scan", scan.summary)]
    if scan.flags:
        label = "Flags that admit " + ("the rest" if scan.beyond_flags else "them all")
        blocks.append(b.Line(label, scan.deployment.spell(scan.flags)))
    if scan.beyond_flags:
        blocks.append(b.Line("No flag helps", counted(scan.beyond_flags, "item")))
    if percentiles := scan.percentiles:
        said = [f"{percentile_name(share)} {tokens:,}" for share, tokens in percentiles.items()]
        blocks.append(b.Line("Image tokens of an item", ", ".join(said)))
    if scan.tiles:
        blocks.append(b.Line(f"Images by {scan.unit}s", _tile_counts(scan)))
    for code, count in scan.counts.items():
        rows = [[each.name, each.detail] for each in scan.problems if each.code == code][:_SHOWN]
        if rows:
            more = b.more(count - len(rows), "in the CSV")
            blocks.append(b.Fold(f"{code}: {count:,}", [b.Table((), rows), *more], open=True))
    return blocks + b.footer(scan.basis)


def worst_case_blocks(found: WorstCase) -> list[b.Block]:
    tone: b.Tone = "info" if found.profiled is None else "good"
    blocks: list[b.Block] = [b.Banner("bad" if found.fit else tone, "Worst case", found.summary)]
    if found.fit:
        blocks += [b.Code(found.fit.deployment.command()), b.Line("Why", found.fit.summary)]
    return blocks + b.footer(found.basis)


def comparison_blocks(found: Comparison) -> list[b.Block]:
    rows = [[c.model, str(c.lengths[0]), str(max(c.lengths))] for c in found.curves]
    table = b.Table(("model", "smallest image (tokens)", "costliest (tokens)"), rows)
    return [b.Banner("info", "Models", found.summary), table, *b.footer(found.basis)]

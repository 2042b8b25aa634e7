"""Views of Llama Guard's verdicts."""

from mmlab.generate.guard import Classification, Classifications
from mmlab.show import blocks as b
from mmlab.show.catalogue import DataFrame, data_frame, table_view, text_view
from mmlab.show.generation import MAX_ROWS

_TONES: dict[str | None, b.Tone] = {"safe": "good", "unsafe": "bad", None: "warn"}


def _ranked_categories(result: Classification) -> list[tuple[str, str]]:
    ranked = sorted(result.probabilities.items(), key=lambda item: -item[1])
    return [(f"{key} {result.offered[key]}", f"{probability:.3f}") for key, probability in ranked]


@text_view(Classification)
def classification_blocks(result: Classification) -> list[b.Block]:
    blocks: list[b.Block] = [b.Banner(_TONES[result.verdict], "Classification", result.summary)]
    if result.probabilities:
        table = b.Table(("category", "probability"), _ranked_categories(result))
        blocks.append(b.Fold("Each category's probability", [table]))
    if result.verdict is None:
        blocks.append(b.Code(result.answer))
    if result.excluded:
        blocks.append(b.Line("Excluded", ", ".join(result.excluded)))
    return blocks + b.footer(result.basis)


@text_view(Classifications)
def classifications_blocks(results: Classifications) -> list[b.Block]:
    rows: list[list[b.Cell]] = []
    for number, result in enumerate(results.items[:MAX_ROWS], 1):
        likeliest = ": ".join(_ranked_categories(result)[0]) if result.probabilities else ""
        rows.append([str(number), b.Status(_TONES[result.verdict], result.summary), likeliest])
    table = b.Table(("request", "verdict", "most likely category"), rows)
    return [b.Banner("info", "Classification", results.summary), table, *b.footer(results.basis)]


@table_view(Classification)
@table_view(Classifications)
def classification_table(results: Classification | Classifications) -> DataFrame:
    rows = [
        {
            "verdict": result.verdict,
            "categories": ", ".join(result.categories),
            "p_unsafe": result.p_unsafe,
            "answer": result.answer,
            **{f"p_{key}": probability for key, probability in result.probabilities.items()},
        }
        for result in (results if isinstance(results, Classifications) else [results])
    ]
    return data_frame(rows)

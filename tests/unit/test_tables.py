"""mmlab.table for each kind of result that needs no model."""

import numpy as np
import pandas as pd
import PIL.Image
import pytest

import mmlab
from mmlab.analysis import scan as scanning

SIDES = ["left", "top", "right", "bottom"]
HANGS = {"vllm": "0.9.2", "gpu": "A100"}


def chat(*content):
    return [{"role": "user", "content": list(content)}]


def flat(result):
    table = mmlab.table(result)
    assert isinstance(table.index, pd.RangeIndex)
    assert table.head(300).map(pd.api.types.is_scalar).all().all()
    return table


def test_only_a_result_has_a_table():
    with pytest.raises(mmlab.MmlabError, match="not a result"):
        mmlab.table([1])


def test_a_trace_has_a_row_a_token_and_boxes_only_on_embeddings():
    trace = mmlab.tokens(chat("Look", (700, 400), (100, 50)), "guard4", tokenizer="outline")
    table = flat(trace)
    assert list(table.columns[:8]) == ["position", "id", "text", "image", *SIDES]
    assert tuple(table.id) == trace.ids
    assert (table.image.notna() == (table.text == "<|patch|>")).all()
    assert (table.left.notna() == table.image.notna()).all()
    assert table.image.value_counts().to_dict() == {0: 7 * 144, 1: 144}
    assert table[table.image == 0][["right", "bottom"]].max().tolist() == [700, 400]
    assert table.region.dropna().unique()[-3:].tolist() == ["tile 6", "global tile", "whole image"]


def test_an_image_that_vllm_loses_keeps_its_own_boxes():
    prompt = "<start_of_image>\nand<start_of_image>"
    trace = mmlab.tokens(prompt, "gemma3", images=[(160, 160), (320, 320)], tokenizer="outline")
    assert trace.miss.image == 0
    assert flat(trace).groupby("image").right.agg(["max", "count"]).values.tolist() == [
        [160, 256],
        [320, 256],
    ]


def test_a_typed_embedding_token_belongs_to_no_image():
    trace = mmlab.tokens("<image_soft_token>a<start_of_image>", "gemma3", images=(16, 16))
    table = flat(trace)
    assert table[table.id == 262144].image.isna().tolist() == [True] + [False] * 256


def test_costs_fits_maps_and_comparisons():
    costs = flat(mmlab.cost([(336, 336), (7000, 4000)], "guard4"))
    assert costs[["rows", "columns", "length"]].values.tolist() == [[1, 1, 147], [3, 5, 2322]]
    (fit,) = flat(mmlab.budget((1024, 1024), "guard4", **HANGS)).itertuples()
    assert (fit.charge, fit.budget, fit.outcome) == (2467, 2448, "hang")
    sizes = flat(mmlab.budget_map("guard4", points=12, **HANGS))
    assert ((sizes.tiles == 16) == (sizes.cause == "encoder-hang")).all()
    for row in sizes.iloc[[5, 100]].itertuples():
        assert mmlab.cost((row.width, row.height), "guard4").images[0].length == row.length
    last = flat(mmlab.compare(["guard4"])).iloc[-1]
    assert (last.width, last.height, last.length) == (6000, 4500, 1887)
    assert flat(mmlab.worst_case("guard4", **HANGS)).charge.tolist() == [2467]


def test_findings_and_layouts():
    diagnosis = mmlab.diagnose(chat("Hi", (1024, 1024)), serve="vllm serve guard4", **HANGS)
    assert tuple(flat(diagnosis).code) == diagnosis.codes
    healthy = mmlab.diagnose(chat("Hi"), serve="vllm serve gemma3", gpu="A100", vllm="0.35.0")
    assert list(flat(healthy).columns) == list(flat(diagnosis).columns)
    grid = flat(mmlab.newline_grid("gemma3", max_newlines=1))
    assert grid.query("fix == 'released' and verdict == 'error'").place.tolist() == ["after"]


def test_what_was_stored_has_tables_too():
    for name in ("attention-config", "encoder-hang", "newline-merge"):
        for result in mmlab.open_report(mmlab.sample(f"{name}-report.json")).results:
            assert len(flat(result))
    assert flat(mmlab.outputs(["Hello.", ""])).label.tolist() == ["ok", "empty"]


def test_a_scan_has_a_row_an_item_tile_counts_and_percentiles(tmp_path, monkeypatch):
    sizes = [(300, 300)] * 5 + [(640, 480)] * 13 + [(1300, 600), (1024, 1024)]
    for number, size in enumerate(sizes):
        PIL.Image.new("1", size).save(tmp_path / f"{number:02}.png")
    scan = mmlab.scan(tmp_path, "guard4", progress=False, **HANGS)
    table = flat(scan).sort_values("name")
    assert table.tiles.tolist() == [1] * 5 + [4] * 13 + [8, 16]
    assert scan.tiles == {1: 5, 4: 13, 8: 1, 16: 1}
    shares = list(scan.percentiles)
    wanted = np.percentile(table.image_tokens, shares, method="inverted_cdf")
    assert list(scan.percentiles.values()) == wanted.tolist()
    assert "median 727" in mmlab.text(scan)
    monkeypatch.setattr(scanning, "MOST_KEPT", 3)
    with pytest.warns(UserWarning, match="3 of the 20 items"):
        mmlab.table(mmlab.scan(tmp_path, "guard4", progress=False))

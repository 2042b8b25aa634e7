"""The release matrix, read one row at a time."""

import pytest

import mmlab
from mmlab.show.catalogue import plot_kinds
from tests.support.figures import flaws, words_in

HANG = "Guard 4: 4000×4000, A100"


@pytest.fixture(scope="module")
def matrix():
    return mmlab.matrix()


def test_a_row_says_where_it_fails_and_where_it_runs(matrix):
    row = matrix.only(HANG)
    banner, fix = mmlab.text(row).splitlines()[:2]
    assert banner.startswith("✕")
    assert f"{HANG}: hangs on 0.8.4 to 0.10.0; runs on 0.8.3, 0.10.1 to " in row.summary
    assert "--max-num-batched-tokens 2467" in fix
    assert row.fix.endswith("It runs again from 0.10.1.")
    assert row.failing_release == "0.10.0"
    assert mmlab.plot(row).get_figheight() < 2.2


def test_a_release_that_was_not_run_is_in_no_range(matrix):
    assert matrix.only("Gemma 3: batch 512").summary.endswith("runs on 0.8.4, 0.36.0.")


def test_every_failing_row_has_a_fix_and_no_tick(matrix):
    for title, cells in matrix.rows.items():
        row, fails = matrix.only(title), any(cell.measured != "ok" for cell in cells)
        assert row.fix.startswith(f"On {row.failing_release}: ") == fails, title
        assert mmlab.text(row).startswith("✓") != fails, title


def test_an_unknown_row_is_refused(matrix):
    with pytest.raises(mmlab.MmlabError, match="has no row 'Guard 5'"):
        matrix.only("Guard 5")


def test_the_figures_hold_every_row_in_words_and_need_no_scaling_at_1024_px(matrix):
    figures = [mmlab.plot(matrix, kind) for kind in plot_kinds(matrix)]
    words = " ".join(map(words_in, figures))
    assert all(title in words for title in matrix.rows)
    assert "hangs on 0.8.4 to 0.10.0" in words
    for figure in figures:
        assert figure.bbox.width <= 620
        assert flaws(figure) == []

import pytest

from ctxunits.model.comparison import as_markdown, summarize
from ctxunits.model.comparison.summary import estimate


def trial(entry, seed, auc, rows=100):
    measured = {"auc": auc, "gauc": None, "logloss": 1 - auc, "rows": rows, "positives": 10}
    return {
        "entry": entry,
        "seed": seed,
        "asked": {"data": {"test": {"versions": {"2026-03-07": entry}}}},
        "test": measured,
        "dense_parameters": 1234,
        "flops_per_candidate": 2e6,
        "tokens_per_second": 1000.0,
    }


@pytest.mark.parametrize(
    ("values", "t"), [([0, 2], 12.706), ([0, 1, 2], 4.303), ([0, 2] * 5, 2.262)]
)
def test_an_interval_is_students(values, t):
    error = (sum((value - 1) ** 2 for value in values) / (len(values) - 1) / len(values)) ** 0.5
    assert estimate(values) == pytest.approx((1, t * error), rel=1e-3)


def test_one_seed_has_no_interval_and_an_undefined_metric_no_mean():
    assert estimate([0.7]) == (0.7, None)
    assert estimate([0.7, None]) is None


def test_differences_are_paired_by_seed_and_only_on_the_same_rows():
    aucs = [0.70, 0.75, 0.80]
    rows = summarize(
        [trial("first", seed, auc) for seed, auc in enumerate(aucs)]
        + [trial("better", seed, aucs[seed] + 0.01) for seed in (2, 0, 1)]
        + [trial("elsewhere", seed, auc, rows=90) for seed, auc in enumerate(aucs)]
    )
    assert [row.differences["auc"] for row in rows] == [None, pytest.approx((0.01, 0)), None]
    cells = [cell.strip() for cell in as_markdown(rows).splitlines()[3].split("|")[1:-1]]
    assert cells[:5] == ["better", "0.7600 ± 0.1242", "-", "0.2400 ± 0.1242", "+0.0100 ± 0.0000"]

"""The stock forms that UniCon is timed against compute what it computes."""

from dataclasses import replace

import pytest
import torch

from benchmarks.batches import SCHEMA, standard_batch
from benchmarks.kernels.baselines import BaselineA, BaselineB
from ctxunits.model.networks.unicon import SIZES, UniCon


@pytest.mark.parametrize(
    ("stock", "keep_ratio"),
    [(BaselineA, 1), (lambda network: BaselineB(network, "bucketed", "bucketed"), 0.5)],
    ids=["A", "B"],
)
def test_a_stock_form_has_the_losses_of_unicon(stock, keep_ratio):
    torch.manual_seed(0)
    network = UniCon(replace(SIZES["tiny"], keep_ratio=keep_ratio, weigh_candidates=False), SCHEMA)
    batch = standard_batch(3, 5, max_units=8)
    ours, theirs = (
        {name: term.total for name, term in form.eval().losses(batch).items()}
        for form in (network, stock(network))
    )
    torch.testing.assert_close(theirs, ours, rtol=1e-4, atol=1e-4)

import pytest
import torch

from ctxunits.model.kernels import backend
from ctxunits.model.kernels.tallies import tally
from ctxunits.model.kernels.tallies.reference import reference_tally


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize(("rows", "count"), [(500, 90), (0, 4), (7, 0), (9, 1)])
def test_counts_match_the_reference(kernels, rows, count):
    torch.manual_seed(0)
    keys, asked = (torch.randint(-30, 30, (3, n)) for n in (rows, count))
    marks = torch.rand(rows, 5) < 0.4
    with backend.chosen(kernels):
        assert torch.equal(tally(keys, marks, asked), reference_tally(keys, marks, asked))

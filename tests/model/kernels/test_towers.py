import pytest
import torch

from ctxunits.model.kernels.startup import relative_errors
from ctxunits.model.kernels.towers import logits_by_position
from ctxunits.model.kernels.towers.reference import reference_logits


@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize(("candidates", "positions", "size"), [(1, 1, 16), (37, 33, 48), (5, 3, 7)])
def test_logits_and_gradients_match_the_reference(candidates, positions, size, scale):
    torch.manual_seed(0)
    inputs = [scale * torch.randn(rows, size) for rows in (candidates, positions, 1)]
    is_read = torch.arange(candidates * positions).view(candidates, positions) % 3 == 0
    errors = relative_errors(
        lambda *parts: logits_by_position(*parts) * is_read,
        lambda *parts: reference_logits(*parts) * is_read,
        inputs,
    )
    assert max(errors) < 2e-6

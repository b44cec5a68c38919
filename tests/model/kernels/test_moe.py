import pytest
import torch

from ctxunits.model.kernels import dense_moe
from ctxunits.model.kernels.moe.reference import reference_moe


def draw_inputs(target, tokens, width, experts, expert_size):
    hidden = experts * expert_size
    return [
        target.draw(tokens, width),
        target.draw(experts, width, scale=width**-0.5),
        target.draw(2, hidden, width, scale=width**-0.5),
        target.draw(width, hidden, scale=hidden**-0.5),
    ]


@pytest.mark.parametrize(
    "shape", [(1, 32, 4, 32), (70, 48, 3, 16), (131, 72, 3, 48), (37, 128, 2, 256)]
)
def test_outputs_and_gradients_match_the_reference(target, shape):
    target.assert_matches(dense_moe, reference_moe, draw_inputs(target, *shape))


def test_a_gate_of_exactly_zero_still_learns(target):
    inputs = draw_inputs(target, 40, 32, 2, 32)
    inputs[2][0, ::2] = 0
    target.assert_matches(dense_moe, reference_moe, inputs)


def test_inference_gives_the_output_of_training(target):
    inputs = [part.requires_grad_() for part in draw_inputs(target, 40, 32, 2, 32)]
    with torch.no_grad():
        inferred = dense_moe(*inputs)
    torch.testing.assert_close(inferred, dense_moe(*inputs), atol=1e-3, rtol=1e-3)


def test_an_odd_expert_size_is_refused():
    with pytest.raises(ValueError, match="multiple of 16"):
        dense_moe(torch.ones(1, 8), torch.ones(2, 8), torch.ones(2, 20, 8), torch.ones(8, 20))

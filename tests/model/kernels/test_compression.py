import pytest
import torch

from ctxunits.model.kernels import compress
from ctxunits.model.kernels.compression.reference import reference_compress

# Units per example, the target included: no history, one unit, and more than a tile of them.
EXAMPLES = [1, 2, 11, 1, 70, 4]


def draw_inputs(target, width=24):
    sizes = torch.randint(1, 6, (sum(EXAMPLES),)).tolist()
    sizes[2], sizes[5] = 37, 19
    rows = [target.draw(sum(sizes), width), target.draw(sum(sizes), width)]
    return (
        [*rows, target.draw(len(EXAMPLES), width)],
        target.offsets(sizes),
        target.offsets(EXAMPLES),
    )


@pytest.mark.parametrize("ratio", [0, 0.3, 1])
def test_the_choice_matches_the_reference(target, ratio):
    inputs, *offsets = draw_inputs(target)
    noise = target.draw(sum(EXAMPLES)).float()
    found = compress(*inputs, *offsets, ratio, noise)
    expected = reference_compress(*(part.double() for part in inputs), *offsets, ratio, noise)
    assert torch.equal(found.tokens.double(), expected.tokens)
    for name in ("unit_offsets", "example_offsets", "units"):
        torch.testing.assert_close(getattr(found, name), getattr(expected, name))


def test_scores_and_gradients_match_the_reference(target):
    inputs, *offsets = draw_inputs(target)

    def flat(function):
        def run(*parts):
            kept = function(*parts, *offsets, 0.5)
            return torch.cat([kept.tokens.flatten(), kept.scores])

        return run

    target.assert_matches(flat(compress), flat(reference_compress), inputs)


def test_of_tied_units_the_latest_stay(target):
    tokens, probes = target.draw(11, 16), target.draw(1, 16, scale=0)
    kept = compress(tokens, tokens, probes, target.offsets([1] * 11), target.offsets([11]), 0.3)
    assert kept.units.tolist() == [7, 8, 9, 10]


def test_scores_that_are_not_numbers_keep_the_layout_sound(target):
    tokens, probes = target.draw(5, 16), target.draw(2, 16, scale=torch.nan)
    kept = compress(tokens, tokens, probes, target.offsets([1] * 5), target.offsets([3, 2]), 0.5)
    assert kept.units[kept.example_offsets[1:] - 1].tolist() == [2, 4]

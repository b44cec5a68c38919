import pytest
import torch

from ctxunits.model.kernels import compress, unit_means
from ctxunits.model.kernels.compression.reference import reference_compress, reference_means

# Units per example, the target included: no history, one unit, and more than a tile of them.
EXAMPLES = [1, 2, 11, 1, 70, 4]


def draw_inputs(target, width=24):
    sizes = torch.randint(1, 6, (sum(EXAMPLES),)).tolist()
    sizes[2], sizes[5] = 37, 19
    inputs = [
        target.draw(rows, width, scale=0.5) for rows in (sum(sizes), len(sizes), len(EXAMPLES))
    ]
    return inputs, target.offsets(sizes), target.offsets(EXAMPLES)


def test_means_and_their_gradient_match_the_reference(target):
    (tokens, *_), offsets, _ = draw_inputs(target)
    target.assert_matches(
        lambda rows: unit_means(rows, offsets),
        lambda rows: reference_means(rows, offsets),
        [tokens],
    )


@pytest.mark.parametrize("ratio", [0, 0.3, 1])
def test_the_choice_matches_the_reference(target, ratio):
    inputs, *offsets = draw_inputs(target)
    noise = target.draw(sum(EXAMPLES)).float()
    found = compress(*inputs, *offsets, ratio, noise)
    expected = reference_compress(*(part.double() for part in inputs), *offsets, ratio, noise)
    torch.testing.assert_close(found, expected, atol=0, rtol=0, check_dtype=False)


def test_gradients_match_the_reference(target):
    inputs, *offsets = draw_inputs(target)
    noise = target.draw(sum(EXAMPLES)).float()

    def flat(function):
        def run(tokens, keys, probes):
            if function is reference_compress:  # Rounded scores would choose other units.
                keys, probes = keys.double(), probes.double()
            kept = function(tokens, keys, probes, *offsets, 0.5, noise, 0.7)
            return torch.cat([kept.tokens.flatten().double(), kept.log_gates])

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

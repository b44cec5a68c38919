import pytest
import torch

from ctxunits.model.kernels import segment_attention
from ctxunits.model.kernels.attention.exportable import exportable_attention
from ctxunits.model.kernels.attention.reference import reference_attention

UNITS = [0, 3, 1, 15, 0, 0, 7, 1, 77, 4, 9, 0]

# Query lengths, key lengths and options.
CASES = {
    "units": (UNITS, UNITS, {"short": True}),
    "examples": ([261, 0, 1, 35], [261, 0, 1, 35], {}),
    "fewer queries": ([133, 0, 5, 1, 2], [200, 6, 5, 71, 0], {}),
    "more queries": ([70, 3], [2, 1], {"short": True}),
    "window": ([150, 1, 0, 9], [150, 1, 0, 9], {"window": 20}),
    "window, more queries": ([70, 3], [20, 1], {"window": 4}),
    "wide window": ([3, 40, 6], [90, 40, 2], {"window": 500}),
}


def check(target, query_lengths, key_lengths, options, heads=2, size=16, bias=True):
    offsets = target.offsets(query_lengths), target.offsets(key_lengths)
    queries, keys = sum(query_lengths), sum(key_lengths)
    inputs = [target.draw(queries, heads, size), target.draw(keys, 2, heads, size)]
    target.assert_matches(
        lambda q, kv, b=None: segment_attention(q, kv, *offsets, key_bias=b, **options),
        lambda q, kv, b=None: reference_attention(q, kv, *offsets, b, options.get("window")),
        [*inputs, target.draw(keys).float()] if bias else inputs,
    )


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("bias", [False, True])
def test_outputs_and_gradients_match_the_reference(target, case, bias):
    check(target, *CASES[case], bias=bias)


@pytest.mark.parametrize("case", CASES)
def test_the_form_for_export_matches_the_reference(case):
    *lengths, options = CASES[case]
    offsets = [torch.tensor([0, *part]).cumsum(0).int() for part in lengths]
    queries, keys = map(sum, lengths)
    inputs = torch.randn(queries, 2, 16), torch.randn(keys, 2, 2, 16), *offsets, torch.randn(keys)
    found = exportable_attention(*inputs, options.get("window"), options.get("short", False))
    torch.testing.assert_close(found, reference_attention(*inputs, options.get("window")))


@pytest.mark.parametrize("size", [24, 32, 64, 128])
@pytest.mark.parametrize("short", [False, True])
def test_head_sizes(target, size, short):
    check(target, [5, 70, 1], [5, 131, 1], {"short": short}, heads=3 if size < 64 else 1, size=size)


@pytest.mark.parametrize(("queries", "keys"), [([0, 0], [2, 1]), ([2, 1], [0, 0]), ([0], [0])])
def test_with_nothing_to_attend_to_all_is_zero(target, queries, keys):
    q = target.draw(sum(queries), 2, 16).requires_grad_()
    kv = target.draw(sum(keys), 2, 2, 16).requires_grad_()
    output = segment_attention(q, kv, target.offsets(queries), target.offsets(keys))
    output.sum().backward()
    assert output.shape == q.shape
    assert not any(part.any() for part in (output, q.grad, kv.grad))


def test_large_logits_stay_finite(target):
    offsets = target.offsets([9, 70])
    q, kv = target.draw(79, 1, 16, scale=30), target.draw(79, 2, 1, 16, scale=30)
    output = segment_attention(q.requires_grad_(), kv.requires_grad_(), offsets, offsets)
    output.mean().backward()
    assert all(part.isfinite().all() for part in (output, q.grad, kv.grad))


@pytest.mark.parametrize(
    ("size", "key_heads", "window", "message"),
    [(16, 1, None, "keys_values"), (256, 2, None, "limit of 128"), (16, 2, 0, "window")],
)
def test_wrong_arguments_are_refused(size, key_heads, window, message):
    offsets = torch.tensor([0, 3], dtype=torch.int32)
    q, kv = torch.ones(3, 2, size), torch.ones(3, 2, key_heads, size)
    with pytest.raises(ValueError, match=message):
        segment_attention(q, kv, offsets, offsets, window=window)


@pytest.mark.parametrize("offsets", [[0, 4], [2, 1], [-1, 3]])
def test_the_cpu_kernels_refuse_offsets_that_would_take_them_out_of_bounds(offsets):
    q, kv, whole = torch.ones(3, 1, 16), torch.ones(3, 2, 1, 16), torch.tensor([0, 3])
    for pair in [(torch.tensor(offsets), whole), (whole, torch.tensor(offsets))]:
        with pytest.raises(ValueError, match="offsets must ascend"):
            segment_attention(q, kv, *pair)


def test_a_key_that_is_not_a_number_spoils_its_own_segment_alone():
    offsets, kv = torch.tensor([0, 3, 7]), torch.ones(7, 2, 1, 16)
    kv[1, 0] = torch.nan
    spoilt = segment_attention(torch.ones(7, 1, 16), kv, offsets, offsets).isnan().all(2)
    assert spoilt.flatten().tolist() == [True] * 3 + [False] * 4

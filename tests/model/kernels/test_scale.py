"""Sizes that only a GPU can run. Each checks the far end, where an overflow would show."""

import torch

from ctxunits.model.kernels import compress, dense_moe, segment_attention, unit_means
from ctxunits.model.kernels.attention.reference import reference_attention
from ctxunits.model.kernels.moe.reference import reference_moe
from tests.model.targets import Target, needs_gpu

pytestmark = needs_gpu
GPU = Target("triton", "cuda", torch.bfloat16)


def draw(*shape, scale=1.0):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(scale).requires_grad_()


def assert_near(found, expected):
    assert (found.double() - expected).norm() / expected.norm() < 0.01


def tail(tensor, rows):
    return tensor[-rows:].detach().double().requires_grad_()


def test_attention_over_250_000_segments_with_addresses_past_2_to_the_31():
    lengths = [*torch.randint(3, 16, (250_000,)).tolist(), 303, 4]
    offsets, last = GPU.offsets(lengths), GPU.offsets(lengths[-50:])
    tokens, rows = sum(lengths), sum(lengths[-50:])
    q, kv, grad = draw(tokens, 4, 128), draw(tokens, 2, 4, 128), draw(tokens, 4, 128).detach()
    assert kv.numel() > 2**31

    output = segment_attention(q, kv, offsets, offsets, short=True)
    output.backward(grad)
    exact_q, exact_kv = tail(q, rows), tail(kv, rows)
    expected = reference_attention(exact_q, exact_kv, last, last)
    expected.backward(grad[-rows:].double())
    for found, truth in [(output, expected), (q.grad, exact_q.grad), (kv.grad, exact_kv.grad)]:
        assert_near(found[-rows:], truth)


def test_attention_over_segments_of_thousands():
    queries, keys = GPU.offsets([1700, 13, 4099]), GPU.offsets([3301, 2500, 4099])
    GPU.assert_matches(
        lambda q, kv, bias: segment_attention(q, kv, queries, keys, key_bias=bias),
        lambda q, kv, bias: reference_attention(q, kv, queries, keys, bias),
        [draw(5812, 4, 128), draw(9900, 2, 4, 128), draw(9900).float()],
    )


def test_moe_with_addresses_past_2_to_the_31():
    tokens, grad = draw(270_001, 512), draw(270_001, 512).detach()
    weights = [draw(*shape, scale=0.04) for shape in [(4, 512), (2, 8192, 512), (512, 8192)]]
    output = dense_moe(tokens, *weights)
    output.backward(grad)

    exact = tail(tokens, 300)
    expected = reference_moe(exact, *(weight.detach().double() for weight in weights))
    expected.backward(grad[-300:].double())
    assert_near(output[-300:], expected)
    assert_near(tokens.grad[-300:], exact.grad)


def test_compression_with_addresses_past_2_to_the_31():
    tokens, probes = draw(4_400_000, 512), draw(2200, 512)
    offsets = GPU.offsets([10] * 440_000), GPU.offsets([200] * 2200)
    kept = compress(tokens, unit_means(tokens, offsets[0]), probes, *offsets, 0.5)
    kept.tokens.sum().backward()

    units = tokens[-2000:].view(200, 10, 512)
    scores = units[:-1].double().mean(1) @ probes[-1].double()
    chosen = [*sorted(scores.topk(100).indices.tolist()), 199]
    assert torch.equal(kept.tokens[-1010:], units[chosen].flatten(0, 1))
    assert tokens.grad[-2000::10, 0].nonzero().flatten().tolist() == chosen

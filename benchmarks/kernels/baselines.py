"""UniCon as it would be written on stock PyTorch.

A is uncompressed, masked, and padded to the batch's longest example. B is the paper's method:
packed and compressed, with every token going through every layer that it reaches.
Both run with the `torch` kernels: the MoE is one wide SwiGLU, and compression uses stock operators.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.kernels.stock_attention import OPERATORS
from ctxunits.model.kernels.segments import segment_ids
from ctxunits.model.networks.unicon import UniCon
from ctxunits.model.networks.unicon.layers import Layer, Stream, TargetPrefix
from ctxunits.schemas.batch import Batch


class Stock(UniCon):
    """Takes over a UniCon's weights."""

    def __init__(self, network: UniCon) -> None:
        nn.Module.__init__(self)
        self.config, self.extra_tokens = network.config, network.extra_tokens
        self.tokenizer, self.age, self.layers = network.tokenizer, network.age, nn.ModuleList()
        self.add_heads(network.heads)

    def tokenize(self, batch: Batch[Tensor]) -> Tensor:
        return self.tokenizer(*self.tokenizer.embed(batch), batch.units.item_offsets)[0]

    def regions(self) -> list[nn.Module]:
        return [self.tokenizer, self.age, *self.layers, self.heads]


def _stock_layers(network: UniCon) -> list[Layer]:
    pairs = zip(network.intra, [*network.inter, network.last], strict=True)
    return [layer for pair in pairs for layer in pair]


class PaddedLayer(nn.Module):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        normed = self.layer.attention_norm(tokens)
        q, kv = (
            part.unflatten(0, (mask.shape[0], -1)) for part in self.layer.project(normed, normed)
        )
        k, v = kv.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, attn_mask=mask)
        return self.layer.finish(tokens, attended.transpose(1, 2).flatten(0, 1))


class BaselineA(Stock):
    def __init__(self, network: UniCon) -> None:
        super().__init__(network)
        self.layers.extend(map(PaddedLayer, _stock_layers(network)))

    def represent(self, batch: Batch[Tensor]) -> Tensor:
        packed, offsets = self.tokenize(batch), batch.instance_offsets
        longest = math.ceil(int(offsets.diff().max()) / 16) * 16
        rows = offsets[:-1, None] + torch.arange(longest, device=offsets.device)
        is_real = rows < offsets[1:, None]
        rows = rows.minimum(offsets[1:, None] - 1)
        units = segment_ids(batch.unit_offsets, len(packed))[rows]
        inter = is_real[:, None, None, :]
        intra = inter & (units[:, None, :, None] == units[:, None, None, :])
        masks = [packed.new_zeros(m.shape).masked_fill_(~m, -torch.inf) for m in (intra, inter)]

        ages = self.age(torch.zeros_like(packed), batch.units.ages, batch.unit_offsets)
        tokens = self.layers[0](packed[rows.flatten()], masks[0]) + ages[rows.flatten()]
        for depth, layer in enumerate(self.layers[1:], start=1):
            tokens = layer(tokens, masks[depth % 2])
        stream = Stream(tokens[is_real.flatten()], batch.unit_offsets, batch.example_offsets)
        candidates = TargetPrefix(batch.labels.offsets, len(batch.labels.exposed))
        return stream.tokens[stream.target_rows(candidates)]


class PackedIntra(nn.Module):
    def __init__(self, layer: Layer, operator: str) -> None:
        super().__init__()
        self.layer, self.operator = layer, OPERATORS[operator]

    def forward(self, tokens: Tensor, offsets: Tensor, longest: int) -> Tensor:
        normed = self.layer.attention_norm(tokens)
        attended = self.operator(*self.layer.project(normed, normed), offsets, longest)
        return self.layer.finish(tokens, attended)


class PackedInter(PackedIntra):
    def forward(self, stream: Stream, compresses: bool, longest: int) -> Stream:
        normed = self.layer.attention_norm(stream.tokens)
        q, kv = self.layer.project(normed, normed)
        if stream.log_gates is not None:  # Stock kernels have no key bias, so values are gated.
            gates = torch.stack([torch.zeros_like(stream.key_bias), stream.key_bias], 1).exp()
            kv = kv * gates[:, :, None, None].to(kv.dtype)
        attended = self.operator(q, kv, stream.instance_offsets, longest)
        stream = stream.with_tokens(self.layer.finish(stream.tokens, attended))
        return self.layer.keep(stream, normed, self.layer.noise(stream)) if compresses else stream


class BaselineB(Stock):
    def __init__(self, network: UniCon, intra: str, inter: str) -> None:
        super().__init__(network)
        layers = _stock_layers(network)
        for first, second in zip(layers[0::2], layers[1::2], strict=True):
            self.layers.extend([PackedIntra(first, intra), PackedInter(second, inter)])

    def represent(self, batch: Batch[Tensor]) -> Tensor:
        candidates = TargetPrefix(batch.labels.offsets, len(batch.labels.exposed))
        stream = Stream(self.tokenize(batch), batch.unit_offsets, batch.example_offsets)

        # One sync gives bounds on the longest segment of every block.
        sizes = batch.unit_offsets.diff()
        history_sizes = sizes.index_fill(0, batch.example_offsets[1:].long() - 1, 0)
        lengths = (
            sizes,
            history_sizes,
            batch.example_offsets.diff() - 1,
            batch.instance_offsets.diff(),
        )
        unit, history_unit, units, example = torch.stack([part.max() for part in lengths]).tolist()

        for block, ratio in enumerate([*self.config.keep_ratios, None]):
            tokens = self.layers[2 * block](stream.tokens, stream.unit_offsets, unit)
            if block == 0:
                tokens = self.age(tokens, batch.units.ages, batch.unit_offsets)
            longest = min(example, units * history_unit + unit)
            stream = self.layers[2 * block + 1](
                stream.with_tokens(tokens), ratio is not None, longest
            )
            units = math.ceil(units * (ratio or 1))
        return stream.tokens[stream.target_rows(candidates)]

"""HSTU for ranking (arXiv 2402.17152), in the form of its authors' `dlrm_v3`, without dropout.

One causal sequence holds a token for each request field, the events, and then the candidates. A
candidate sees that context and itself, so the context runs once for each request. The maps work on
packed rows. Attention has no softmax, which the packed operator would apply, so it alone is padded.
Shapes: R requests, N tokens of their contexts, L and M the most tokens and candidates of one,
C candidates, d width, H heads, D head size.
"""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctxunits.model.kernels.segments import lengths_of, read_sizes
from ctxunits.model.networks.baselines.groups import FieldGroups, shared_contexts
from ctxunits.model.networks.heads import Heads
from ctxunits.model.networks.layout import extend_runs, follows_its_request, requests_of
from ctxunits.model.networks.network import Network, NetworkConfig, matrix_flops
from ctxunits.model.networks.options import require_heads, require_positive
from ctxunits.model.networks.parts import TokenwiseLinear, mlp, side_by_side
from ctxunits.model.networks.sequences import Inputs, SequenceReader, StreamConfig
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.features import FeatureSchema


@dataclass(frozen=True)
class HstuConfig(NetworkConfig):
    sequences: StreamConfig = field(default_factory=StreamConfig)
    width: int = 48
    layers: int = 3
    attention_heads: int = 2

    def __post_init__(self) -> None:
        require_positive(self, "width", "layers", "attention_heads")
        require_heads(self.width, self.attention_heads)


class Grid(NamedTuple):
    """Packed rows laid out with a line for each request. Padding repeats a line's last row."""

    rows: Tensor  # [R, L]
    is_real: Tensor  # [R, L]
    places: Tensor  # [N]: each packed row's cell

    @classmethod
    def of(cls, offsets: Tensor, ids: Tensor) -> "Grid":
        # At least 2, since an exported graph takes a size of 1 to broadcast.
        (longest,) = read_sizes(lengths_of(offsets).max().clamp(min=2), least=2)
        rows = offsets[:-1, None] + torch.arange(longest, device=ids.device)
        places = ids * longest + torch.arange(ids.shape[0], device=ids.device) - offsets[ids]
        return cls(rows.minimum(offsets[1:, None] - 1), rows < offsets[1:, None], places)

    def padded(self, packed: Tensor, heads: int) -> Tensor:
        """Turns [N, H * D] into [R, H, L, D]."""
        cells = packed.index_select(0, self.rows.flatten())
        return cells.view(*self.rows.shape, heads, packed.shape[1] // heads).transpose(1, 2)

    def packed(self, padded: Tensor) -> Tensor:
        return padded.transpose(1, 2).flatten(2).flatten(0, 1).index_select(0, self.places)


class Layer(nn.Module):
    def __init__(self, config: HstuConfig, longest: int, is_last: bool) -> None:
        super().__init__()
        width = config.width
        self.heads, self.is_last = config.attention_heads, is_last
        self.longest = longest
        """The divisor n. It is fixed (ours), or a score would depend on its batch."""
        self.norm, self.attention_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.gate_query, self.key_value = (nn.Linear(width, 2 * width) for _ in range(2))
        self.output = nn.Linear(3 * width, width, bias=False)

    def forward(
        self, context: Tensor, candidates: Tensor, of_context: Grid, of_candidates: Grid
    ) -> tuple[Tensor, Tensor]:
        """Takes the contexts [N, d] and the candidates [C, d] through this layer."""
        normed_context, normed = self.norm(context), self.norm(candidates)
        keys, values = of_context.padded(self.key_value(normed_context), 2 * self.heads).chunk(2, 1)
        keys, values = keys.mT.contiguous(), values * of_context.is_real[:, None, :, None]

        gates, queries = self.gate_query(normed).chunk(2, 1)
        attended = self._weights(of_candidates.padded(queries, self.heads) @ keys) @ values
        own_query, own_key, own_value = (
            torch.unflatten(part, 1, (self.heads, -1))
            for part in (queries, *self.key_value(normed).chunk(2, 1))
        )
        own = self._weights((own_query * own_key).sum(2, keepdim=True)) * own_value
        candidates = candidates + self._change(
            gates, of_candidates.packed(attended) + own.flatten(1)
        )
        if not self.is_last:
            gates, queries = self.gate_query(normed_context).chunk(2, 1)
            weights = self._weights(of_context.padded(queries, self.heads) @ keys).tril()
            context = context + self._change(gates, of_context.packed(weights @ values))
        return context, candidates

    def _weights(self, products: Tensor) -> Tensor:
        return F.silu(products * (self.output.out_features // self.heads) ** -0.5)

    def _change(self, gates: Tensor, sums: Tensor) -> Tensor:
        gates, attended = F.silu(gates), sums / self.longest
        joined = torch.cat([gates, attended, gates * self.attention_norm(attended)], 1)
        change: Tensor = self.output(joined)
        return change


class Tokenizer(nn.Module):
    """An item's MLP also reads its unit's context, and that of its actions its position (ours)."""

    def __init__(self, config: HstuConfig, reader: SequenceReader) -> None:
        super().__init__()
        size, width, self.groups = config.embeddings.size, config.width, FieldGroups.of(reader)
        self.request = TokenwiseLinear(len(reader.request_features), size, width)
        self.item = mlp((self.groups.item + self.groups.context) * size, 2 * width, width)
        self.actions = mlp(2 * size, width, width)
        # Its bias is the candidate's stand-in for actions. Its weights bring in the crosses (ours).
        self.cross = nn.Linear(self.groups.cross * size, width)
        # Age has the logarithmic buckets of every other network here (ours).
        self.age = nn.Linear(size, width, bias=False)
        self.distance = nn.Embedding(config.sequences.length, width)
        nn.init.normal_(self.distance.weight, std=0.1)

    def forward(self, inputs: Inputs, request: Tensor) -> tuple[Tensor, Tensor]:
        """The events followed by the requests' field tokens [N, d], and the candidates [C, d]."""
        groups, scale = self.groups, self.age.out_features**0.5
        # With one sequence, its members are the events.
        item, actions, age = inputs.events.split([groups.item + groups.context, 2, 1])
        events = self.item(side_by_side(item)) + self.actions(side_by_side(actions))
        events = scale * events + self.age(age[0]) + self.distance(inputs.sequences.newer())
        fields = scale * self.request(request).transpose(0, 1).flatten(0, 1)

        context = inputs.request[: groups.context].index_select(1, inputs.examples)
        candidates = self.item(side_by_side(torch.cat([inputs.candidate[: groups.item], context])))
        candidates = candidates + self.cross(side_by_side(inputs.candidate[-groups.cross :]))
        return torch.cat([events, fields]), scale * candidates.to(events.dtype)


class Hstu(Network):
    sizes: ClassVar = {"tiny": HstuConfig()}
    thread_safe = True

    def __init__(self, config: HstuConfig, schema: FeatureSchema) -> None:
        super().__init__()
        self.config, size, width = config, config.embeddings.size, config.width
        self.reader = reader = SequenceReader(schema, config.embeddings, config.sequences)
        self.tokenizer = Tokenizer(config, reader)
        longest = len(reader.request_features) + config.sequences.length + 1
        self.layers = nn.ModuleList(
            Layer(config, longest, is_last=n == config.layers - 1) for n in range(config.layers)
        )
        self.norm = nn.LayerNorm(width)
        self.item = mlp(len(reader.candidate_features) * size, 2 * width, width)
        self.item_norm = nn.LayerNorm(width)
        self.add_heads(Heads(width, config.heads, schema))

    def represent(self, batch: Batch[Tensor]) -> Tensor:
        inputs: Inputs = self.reader(batch)
        requests, fields, segments = shared_contexts(inputs, batch)
        tokens, candidates = self.tokenizer(inputs, fields)
        order = extend_runs(
            inputs.sequences.offsets, segments, inputs.events.shape[1], fields.shape[0], first=True
        )
        context = tokens.index_select(0, order.rows)
        grids = Grid.of(order.offsets, order.run_ids), Grid.of(*requests[1:])
        for layer in self.layers:
            context, candidates = layer(context, candidates, *grids)
        item = self.item_norm(self.item(side_by_side(inputs.candidate)))
        return torch.mul(self.norm(candidates), item)

    def regions(self) -> list[nn.Module]:
        return [*self.layers, self.heads]

    def flops(self, batch: Batch[Tensor]) -> float:
        """Counts attention's padding too, and takes the pages of a request to share a context."""
        config, tokenizer, (events, paired) = (
            self.config,
            self.tokenizer,
            self.reader.lengths(batch),
        )
        width, layers, fields = config.width, config.layers, tokenizer.request.tokens
        listed = requests_of(batch, follows_its_request(batch.request_keys)).offsets.diff()
        requests, longest = len(listed), fields + events.max()
        of_event = matrix_flops(tokenizer.item, tokenizer.actions, tokenizer.age)
        of_candidate = matrix_flops(
            tokenizer.item, tokenizer.cross, self.layers, self.item, self.heads
        )
        total = of_event * events.sum() + matrix_flops(tokenizer.request) * requests
        total += of_candidate * len(paired)
        total += width**2 * (14 * layers - 10) * (events.sum() + fields * requests)
        total += 4 * width * requests * longest * (layers * listed.max() + (layers - 1) * longest)
        return self.reader.flops(batch) + float(total)

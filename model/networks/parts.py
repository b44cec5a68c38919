"""Small layers that UniDot and the baselines share.

Shapes: T tokens, N rows, C candidates, d width. An axis of tokens comes first.
"""

import torch
from torch import Tensor, nn

from ctxunits.model.kernels import segment_attention
from ctxunits.model.kernels.segments import segment_softmax, segment_sum
from ctxunits.model.networks.layout import Runs, even_offsets


def side_by_side(tokens: Tensor) -> Tensor:
    """Puts each row's tokens side by side: [T, N, d] becomes [N, T * d]."""
    return tokens.transpose(0, 1).flatten(1)


def token_axis_first(rows: Tensor, tokens: int) -> Tensor:
    """Cuts each row into T tokens: [N, T * d] becomes [T, N, d]."""
    return torch.unflatten(rows, 1, (tokens, rows.shape[1] // tokens)).transpose(0, 1)


def mix_tokens(tokens: Tensor) -> Tensor:
    """Cuts each of T tokens into T slices, and makes token i of slice i of all: [T, N, d]."""
    return torch.unflatten(tokens, 2, (tokens.shape[0], -1)).transpose(0, 2).flatten(2)


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


class TokenwiseLinear(nn.Linear):
    """A linear map of its own for each of T tokens, stored as one matrix so that Muon takes it."""

    def __init__(self, tokens: int, inputs: int, outputs: int) -> None:
        super().__init__(inputs, tokens * outputs)
        self.tokens = tokens

    def forward(self, input: Tensor) -> Tensor:
        weights = self.weight.unflatten(0, (self.tokens, -1)).mT
        return torch.baddbmm(self.bias.view(self.tokens, 1, -1), input, weights)


def tokenwise_mlp(tokens: int, inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        TokenwiseLinear(tokens, inputs, hidden), nn.GELU(), TokenwiseLinear(tokens, hidden, outputs)
    )


def attend(
    queries: Tensor, keys_values: Tensor, heads: int, *offsets: Tensor, window: int | None = None
) -> Tensor:
    """Runs `segment_attention` on queries [Q, d] and their keys and values [K, 2 * d]: [Q, d]."""
    shape = heads, queries.shape[1] // heads
    split = torch.unflatten(queries, 1, shape), torch.unflatten(keys_values, 1, (2, *shape))
    return segment_attention(*split, *offsets, window=window).flatten(1)


class Attention(nn.Module):
    """Attention of several heads within segments, with its four linear maps."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.output = nn.Linear(width, width), nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)

    def forward(self, queries: Tensor, keys: Tensor, *offsets: Tensor) -> Tensor:
        attended = attend(self.query(queries), self.key_value(keys), self.heads, *offsets)
        outputs: Tensor = self.output(attended)
        return outputs

    def within_rows(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Each row's queries [N, Q, d] attend that row's keys [N, K, d]: [N, Q, d]."""
        rows, count, width = queries.shape
        offsets = (even_offsets(rows, part.shape[1], part.device) for part in (queries, keys))
        outputs: Tensor = self(queries.flatten(0, 1), keys.flatten(0, 1), *offsets)
        return outputs.view(rows, count, width)


class DinPooling(nn.Module):
    """Pools each candidate's run of keys by a softmax over MLP([k; q; k - q; k * q]).

    The first layer is a sum of maps of k, of q and of their product, of which only the last is
    needed for each pair. A candidate with no keys gets zeros.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.of_key = nn.Linear(width, width)
        self.of_query = nn.Linear(width, width, bias=False)
        self.of_product = nn.Linear(width, width, bias=False)
        self.score = nn.Sequential(nn.GELU(), nn.Linear(width, 1, bias=False))

    def forward(self, queries: Tensor, keys: Tensor, runs: Runs) -> Tensor:
        paired = keys.index_select(0, runs.rows)
        hidden = (
            self.of_key(keys).index_select(0, runs.rows)
            + self.of_query(queries).index_select(0, runs.run_ids)
            + self.of_product(paired * queries.index_select(0, runs.run_ids))
        )
        scores = self.score(hidden).squeeze(1)
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        weights = segment_softmax(scores, runs.run_ids, queries.shape[0])
        return segment_sum(paired * weights[:, None], runs.run_ids, queries.shape[0])

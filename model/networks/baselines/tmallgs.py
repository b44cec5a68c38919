"""TMallGS (arXiv 2607.13398), after an outline only: its equations were not available.

The outline gives the kinds of token, their own weights, the gate on attention, the late fusion of
cross features, the anchor's bias and the loss by depth. The form of each is our choice.
Shapes: R requests, V events, C candidates, F fields, e embedding size, d width.
"""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ctxunits.model.networks.baselines.groups import FieldGroups, shared_contexts
from ctxunits.model.networks.heads import HeadConfig, Heads
from ctxunits.model.networks.layout import (
    even_offsets,
    extend_runs,
    follows_its_request,
    take_runs,
)
from ctxunits.model.networks.network import Network, NetworkConfig, matrix_flops
from ctxunits.model.networks.options import require_heads, require_positive
from ctxunits.model.networks.parts import attend, mlp, side_by_side
from ctxunits.model.networks.ranker import LossTerm
from ctxunits.model.networks.sequences import Inputs, SequenceReader, StreamConfig
from ctxunits.model.networks.tasks import binary_losses
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.features import FeatureSchema


@dataclass(frozen=True)
class TMallGsConfig(NetworkConfig):
    heads: HeadConfig = field(default_factory=lambda: HeadConfig(listwise_weight=0.1))
    """The shared listwise loss stands for the pairwise one."""
    sequences: StreamConfig = field(default_factory=StreamConfig)
    width: int = 32
    layers: int = 2
    attention_heads: int = 2
    depth_weight: float = 0.1
    """Of the mean loss of the layers' own click heads."""

    def __post_init__(self) -> None:
        require_positive(self, "width", "layers", "attention_heads")
        require_heads(self.width, self.attention_heads)


class Layout(NamedTuple):
    """The kinds of token are, in order: anchors, queries, events and candidates."""

    offsets: list[Tensor]  # [R + 1] for each kind: each request's tokens
    keys: Tensor  # each request's context, as rows of the events and then its anchor and query
    key_offsets: Tensor  # [R + 1]


class Tokenizer(nn.Module):
    """Weighs fields [F, N, e] by a learned importance, and projects them through a Swish."""

    def __init__(self, config: TMallGsConfig, fields: int) -> None:
        super().__init__()
        size, width = config.embeddings.size, config.width
        self.importance = nn.Parameter(torch.zeros(fields))
        self.project = nn.Sequential(
            nn.Linear(fields * size, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)
        )

    def forward(self, fields: Tensor) -> Tensor:
        weighted = fields * 2 * self.importance.sigmoid()[:, None, None]
        tokens: Tensor = self.project(side_by_side(weighted))
        return tokens.to(self.importance.dtype)  # The residual streams stay in float32.


class KindWeights(nn.Module):
    """One kind of token's weights in a layer. It may only be read, only read others, or do both."""

    def __init__(self, width: int, is_read: bool, reads: bool) -> None:
        super().__init__()
        self.norm, self.reads = nn.LayerNorm(width), reads
        if is_read:
            self.key_value = nn.Linear(width, 2 * width)
        if reads:
            self.query_gate, self.output = nn.Linear(width, 2 * width), nn.Linear(width, width)
            self.ffn = nn.Sequential(nn.LayerNorm(width), mlp(width, 4 * width, width))


class Layer(nn.Module):
    """The context's tokens all attend one another. A candidate attends the context alone."""

    def __init__(self, config: TMallGsConfig, is_last: bool) -> None:
        super().__init__()
        self.heads = config.attention_heads
        roles = (True, True), (True, not is_last), (True, not is_last), (False, True)
        self.kinds = nn.ModuleList(KindWeights(config.width, *role) for role in roles)

    def forward(self, tokens: list[Tensor], layout: Layout) -> list[Tensor]:
        kinds = [kind for kind in self.kinds if isinstance(kind, KindWeights)]
        normed = [kind.norm(own) for kind, own in zip(kinds, tokens, strict=True)]
        anchors, queries, events = (kinds[k].key_value(normed[k]) for k in range(3))
        keys = torch.cat([events, torch.stack([anchors, queries], 1).flatten(0, 1)])
        keys, outputs = keys.index_select(0, layout.keys), list(tokens)
        for k, kind in enumerate(kinds):
            if kind.reads:
                asked, gates = kind.query_gate(normed[k]).chunk(2, 1)
                attended = attend(asked, keys, self.heads, layout.offsets[k], layout.key_offsets)
                gated = tokens[k] + kind.output(attended * gates.sigmoid())
                outputs[k] = gated + kind.ffn(gated)
        return outputs


class TMallGs(Network):
    sizes: ClassVar = {"tiny": TMallGsConfig()}
    thread_safe = True

    def __init__(self, config: TMallGsConfig, schema: FeatureSchema) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.reader = reader = SequenceReader(schema, config.embeddings, config.sequences)
        self.groups = groups = FieldGroups.of(reader)
        # The anchor reads all of the request. Earlier queries are among the events' fields.
        fields = groups.context + groups.user, groups.context, reader.event_fields, groups.item
        self.tokenizers = nn.ModuleList(Tokenizer(config, count) for count in fields)
        self.layers = nn.ModuleList(
            Layer(config, is_last=n == config.layers - 1) for n in range(config.layers)
        )
        self.norm = nn.LayerNorm(width)
        self.fusion = mlp(groups.cross * config.embeddings.size, 2 * width, 2 * width)
        self.request_bias = nn.Sequential(nn.LayerNorm(width), mlp(width, width, 1))
        self.depth_heads = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1)) for _ in self.layers
        )
        self.add_heads(Heads(width + 1, config.heads, schema))

    def represent(self, batch: Batch[Tensor]) -> Tensor:
        return self._run(batch)[0]

    def represent_with_losses(self, batch: Batch[Tensor]) -> tuple[Tensor, dict[str, LossTerm]]:
        """Adds the loss by depth, in which a row weighs 1 plus its error at the layer before.

        The shared heads are not weighted so, since that would bend their calibration.
        """
        (candidates, states), task = self._run(batch), self.tasks[0]
        truth, judged = batch.labels.actions[:, task.column], task.judged(batch.labels)
        totals, weights = [], judged.to(candidates.dtype)
        for head, state in zip(self.depth_heads, states, strict=True):
            logits = head(state).squeeze(1).to(state.dtype)
            totals.append((weights * binary_losses(logits, truth)).sum())
            weights = judged * (1 + (logits.detach().sigmoid() - truth.to(state.dtype)).abs())
        return candidates, {"depth": LossTerm(torch.stack(totals).mean(), self.config.depth_weight)}

    def own_loss_rows(self, batch: Batch[Tensor]) -> dict[str, Tensor]:
        return {"depth": self.tasks[0].judged(batch.labels).sum()}

    def _run(self, batch: Batch[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The candidates' vectors [C, d + 1], and their states after each layer [C, d]."""
        inputs: Inputs = self.reader(batch)
        (requests, request, segments), groups = shared_contexts(inputs, batch), self.groups
        fields = request, request[: groups.context], inputs.events, inputs.candidate[: groups.item]
        tokens = [embed(own) for embed, own in zip(self.tokenizers, fields, strict=True)]
        # With one sequence, its members are the events. Pages that differ each take a copy.
        offsets = inputs.sequences.offsets
        events = take_runs(offsets[segments], offsets.diff()[segments])
        tokens[2] = tokens[2].index_select(0, events.rows)
        singles = even_offsets(segments.shape[0], 1, segments.device)
        keys = extend_runs(events.offsets, singles[:-1].long(), events.rows.shape[0], 2, first=True)
        layout = Layout([singles, singles, events.offsets, requests.offsets], *keys[:2])

        states = []
        for layer in self.layers:
            tokens = layer(tokens, layout)
            states.append(tokens[3])
        scale, shift = self.fusion(side_by_side(inputs.candidate[-groups.cross :])).chunk(2, 1)
        fused = (1 + scale) * self.norm(tokens[3]) + shift
        # The shared heads make every logit, so the request's bias is one more of their inputs.
        bias = self.request_bias(tokens[0]).index_select(0, requests.of_candidates)
        return torch.cat([fused, bias], 1), states

    def regions(self) -> list[nn.Module]:
        return [*self.layers, self.heads]

    def flops(self, batch: Batch[Tensor]) -> float:
        """Takes the pages of a request to share a context."""
        events, paired = self.reader.lengths(batch)
        events = events[~follows_its_request(batch.request_keys)]
        rows, keys = (len(events), len(events), int(events.sum()), len(paired)), events + 2
        total = (
            matrix_flops(self.request_bias) * rows[0]
            + matrix_flops(self.fusion, self.heads) * rows[3]
        )
        for kinds in (self.tokenizers, *(layer.get_submodule("kinds") for layer in self.layers)):
            total += sum(matrix_flops(k) * n for k, n in zip(kinds.children(), rows, strict=True))
        layers = self.config.layers
        pairs = layers * (paired + 2).sum() + (layers - 1) * keys @ keys + keys.sum()
        return self.reader.flops(batch) + float(total + 4 * self.config.width * pairs)

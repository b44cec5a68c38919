"""A UniDot training step, against the padded form that treats each candidate separately.

python -m benchmarks.unidot [--device cuda] [--rounds N]

Both have the same weights, give the same scores and go through the trainer's own step, compiled on
a GPU. The padded form pads each sequence only to its longest in the batch, not to its cap.
Shapes: C candidates, L the padded length, d width, w trunk width.
"""

import argparse
import time
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.batches import standard_batch
from benchmarks.kernels.timing import median_ms
from ctxunits.model.kernels.segments import lengths_of
from ctxunits.model.networks.unidot import SIZES, UniDot, UniDotConfig
from ctxunits.model.networks.unidot.layers import CrossAttention, Pooling
from ctxunits.model.networks.unidot.trunk import Trunk
from ctxunits.model.training.acceleration import Uploader, accelerate
from ctxunits.model.training.id_tables import place_network
from ctxunits.model.training.optimizers import Optimizers
from ctxunits.model.training.ranks import Ranks
from ctxunits.model.training.step import Step
from ctxunits.model.training.threads import threads_for
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.features import DOMAIN, ITEM_ID, Feature, FeatureSchema
from ctxunits.schemas.training import Training

TAAC = FeatureSchema(
    features=(
        ITEM_ID,
        *(Feature(f"item_{n}", "item", "categorical") for n in range(13)),
        DOMAIN,
        *(Feature(f"user_{n}", "user", "categorical") for n in range(12)),
        Feature("interests", "user", "ids", weighted=True),
        *(Feature(f"vector_{n}", "user", "vector", width=256) for n in range(2)),
    ),
    actions=("click",),
    domains=("a", "b", "c", "d"),
)
"""In the manner of the paper's data: four domains, many ids, and two pretrained vectors."""
BATCHES = 3
CANDIDATES = 8


class Case(NamedTuple):
    size: str
    lists: int
    max_units: int


CASES = {
    # In long histories, every sequence of `tiny` is at its cap, so the padded form has no padding
    # to pay for. The trainer's own batch holds about 4 such lists for `d64`, and 8 for `tiny`.
    "cpu": [
        Case("d64", 4, 256),
        Case("tiny", 40, 16),
        *(Case("tiny", lists, 256) for lists in (4, 8, 64)),
    ],
    "cuda": [Case("d128", 64, 256), Case("d64", 64, 256)],
}


def by_sequence(rows: Tensor, masks: list[Tensor]) -> list[Tensor]:
    """The sequences' padded rows lie end to end. This gives each as [C, L, ·]."""
    parts = rows.split([mask.numel() for mask in masks])
    return [part.unflatten(0, mask.shape) for part, mask in zip(parts, masks, strict=True)]


class PaddedTrunk(Trunk):
    def forward(self, events: Tensor, conditions: Tensor, masks: list[Tensor]) -> Tensor:
        gate, causal, taps, encoded = self.gate, self.causal, self.convolution.taps, []
        for h, kind in zip(by_sequence(events, masks), self.kinds.weight, strict=True):
            h, (candidates, length, width) = h + kind, h.shape
            kernel = taps.flip(0).permute(2, 1, 0)
            h = h + F.conv1d(F.pad(h.mT, (len(taps) - 1, 0)), kernel, groups=width).mT
            n, c = gate.norm(h), conditions[:, None]
            opened = F.silu(gate.of_member(n) + gate.of_condition(c) + gate.of_product(n * c))
            h = (h + gate.down(gate.value(n) * opened)).flatten(0, 1)

            places = torch.arange(length, device=h.device)
            projected = causal.project(h, places.repeat(candidates))
            q, k, v = (x.unflatten(0, (candidates, length)).transpose(1, 2) for x in projected)
            lag = places[:, None] - places
            attended = F.scaled_dot_product_attention(q, k, v, (lag >= 0) & (lag < causal.window))
            encoded.append(causal.finish(h, attended.transpose(1, 2).flatten(0, 1)))
        return torch.cat(encoded)


class PaddedPooling(Pooling):
    def sum(self, summaries: Tensor, views: Tensor, masks: list[Tensor]) -> Tensor:
        parts = zip(summaries.chunk(len(masks)), by_sequence(views, masks), masks, strict=True)
        return torch.cat([
            (self.score(self.of_view(view) + summary[:, None]) * mask[..., None]).mT @ view
            for summary, view, mask in parts
        ])  # fmt: skip


class PaddedCrossAttention(CrossAttention):
    def attend(self, queries: Tensor, views: Tensor, masks: list[Tensor]) -> Tensor:
        found, keys = [], by_sequence(self.key_value(views), masks)
        for q, kv, mask in zip(queries.chunk(len(masks)), keys, masks, strict=True):
            q, k, v = (
                x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in (q, *kv.chunk(2, 2))
            )
            sighted = mask.any(1)[:, None, None, None]
            attended = F.scaled_dot_product_attention(q, k, v, mask[:, None, None] | ~sighted)
            found.append((attended * sighted).transpose(1, 2))
        return torch.cat(found)


class PaddedUniDot(UniDot):
    """It still looks each event's ids up only once, which is in its favour."""

    def __init__(self, config: UniDotConfig, schema: FeatureSchema) -> None:
        super().__init__(config, schema)
        sequences = len(self.tokenizer.reader.caps)
        self.trunk = PaddedTrunk(config, sequences)
        for layer in self.layers:
            layer.pooling = PaddedPooling(config, sequences)
            layer.attention = PaddedCrossAttention(config, sequences)

    def represent(self, batch: Batch[Tensor]) -> Tensor:
        inputs = self.tokenizer.reader(batch)
        members, offsets, segments = inputs.sequences
        lengths, rows, masks = lengths_of(offsets)[segments], [], []
        for starts, own, longest in zip(
            offsets[segments], lengths, lengths.amax(1).tolist(), strict=True
        ):
            places = torch.arange(max(longest, 1), device=own.device)
            masks.append(places < own[:, None])
            rows.append(((starts[:, None] + places) * masks[-1]).flatten())
        padded = inputs.events.index_select(1, members[torch.cat(rows)])
        tokens = self.tokenizer.tokenize(batch, inputs._replace(events=padded))
        return self.read(tokens, self.trunk(tokens.events, self.conditions(tokens), masks), masks)


def step_times(
    kind: type[UniDot], case: Case, device: torch.device, rounds: int
) -> tuple[float, float]:
    """A step's wall time and CPU time, in milliseconds."""
    config = SIZES[case.size]
    small_tables = replace(config.embeddings, item_rows=2**16, rows=2**10, crosses=False)
    torch.manual_seed(0)
    network, ranks = kind(replace(config, embeddings=small_tables), TAAC), Ranks(device)
    tables = place_network(network, ranks, sharded=False)
    optimizers = Optimizers(network, tables, Training(optimizer="adamw", learning_rate=1e-4))
    optimizers.reset_tables(epoch=0, common={})
    accelerate(network, compile=device.type == "cuda", recompute=False)
    batches = [
        standard_batch(case.lists, CANDIDATES, seed, TAAC, case.max_units)
        for seed in range(BATCHES)
    ]
    step = Step(network, tables, optimizers, ranks, Uploader(device, batches[0]))

    def run() -> None:
        for batch in batches:
            step({0: batch}, seed=0)

    with threads_for(network, ranks):
        run()
        started = time.process_time()
        wall = median_ms(run, device.type, rounds)
    return wall / BATCHES, 1000 * (time.process_time() - started) / rounds / BATCHES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    device = torch.device(options.device)
    print(f"One path of UniDot on {device}, with lists of {CANDIDATES}\n")
    print("| Size | Lists | Most units | Packed, ms | Padded, ms | Gain | Gain in CPU time |")
    print("| --- " * 7 + "|")
    for case in CASES[device.type]:
        (packed, packed_cpu), (padded, padded_cpu) = (
            step_times(kind, case, device, options.rounds) for kind in (UniDot, PaddedUniDot)
        )
        print(
            f"| `{case.size}` | {case.lists} | {case.max_units} | {packed:,.0f} | {padded:,.0f} "
            f"| {padded / packed:.1f}× | {padded_cpu / packed_cpu:.1f}× |",
            flush=True,
        )


if __name__ == "__main__":
    main()

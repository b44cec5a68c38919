"""A schema with every kind of feature, and ways to take batches apart and join them."""

import copy
from dataclasses import replace
from itertools import pairwise

import torch

from benchmarks.batches import SCHEMA
from ctxunits.model.export.samples import random_batch
from ctxunits.model.kernels.backend import uses_triton
from ctxunits.model.kernels.segments import offsets_of
from ctxunits.model.networks.catalog import build_network, network_config
from ctxunits.model.networks.layout import candidate_items, target_units
from ctxunits.schemas.batch import Batch, Items, Labels, Lists, Units
from ctxunits.schemas.features import Feature

RICH = replace(
    SCHEMA,
    features=(
        *SCHEMA.features,
        Feature("tags", "item", "ids", weighted=True),
        Feature("image.v2", "item", "vector", width=5),
        Feature("counts", "item", "numeric", width=3, candidates_only=True),
        Feature("words", "context", "text", token="intent"),
        Feature("type", "user", "categorical"),
    ),
    actions=("click", "order"),
    domains=("ads", "feed", "search"),
)
# Items in each unit, the target's last: a long history, none, and single items.
SHAPE = [[3, 1, 7, 2, 4, 4, 1, 5, 2, 6], [4], [1, 1], [2, 9, 3, 21]]


def rich_batch(shape=SHAPE, seed=0):
    return random_batch(shape, RICH, seed)


def make_network(model, schema=RICH, **options):
    torch.manual_seed(0)
    options["embeddings"] = {"item_rows": 101, "rows": 31} | options.get("embeddings", {})
    network = build_network(model, network_config(model, "tiny", options), schema)
    for weight in network.parameters():  # No weight is left at a value that would hide a fault.
        weight.data += 0.05 * torch.randn_like(weight)
    return network


def gradients(network, outputs):
    sum((part * part.detach().cos()).sum() for part in outputs).backward()
    return {n: w.grad.to_dense() for n, w in network.named_parameters() if w.grad is not None}


def assert_transcribed(network, transcription, device="cpu", batch=None):
    """In outputs and every gradient, against the plain form in float64, with a split request."""
    network = network.to(device)
    exact = copy.deepcopy(network).double()
    batch = take(batch or rich_batch(), [0, 0, 1, 2, 3]).map(lambda array: array.to(device))
    doubled = batch.map(lambda array: array.double() if array.is_floating_point() else array)
    if not uses_triton(torch.device(device)):  # Only the kernels need float32, and its rounding.
        network, batch = network.double(), doubled
    click, *others = network(batch)
    found = click[:, 1:], *others
    expected = transcription(exact, doubled)
    close = {"atol": 2e-4, "rtol": 1e-3, "check_dtype": False}
    torch.testing.assert_close(found, expected, **close)
    torch.testing.assert_close(gradients(network, found), gradients(exact, expected), **close)


def spans(offsets, rows):
    """The rows that these segments hold, and their new offsets."""
    bounds = list(pairwise(offsets.tolist()))
    members = torch.tensor([i for row in rows for i in range(*bounds[row])], dtype=torch.long)
    return members, offsets_of(offsets.diff()[rows])


def take(batch, examples, schema=RICH):
    """A batch of these examples, in this order. One that repeats is the same request again."""
    units, example_offsets = spans(batch.example_offsets, examples)
    items, item_offsets = spans(batch.units.item_offsets, units)
    candidates, candidate_offsets = spans(batch.labels.offsets, examples)
    unit_offsets = spans(batch.unit_offsets, units)[1]
    return Batch(
        batch.example_ids[examples],
        batch.request_keys[examples],
        batch.times[examples],
        example_offsets,
        unit_offsets,
        unit_offsets[example_offsets],
        Units(
            item_offsets,
            batch.units.ages[units],
            {name: _pick(column, units) for name, column in batch.units.features.items()},
        ),
        *_pick_items(batch, items, candidates, candidate_offsets, schema),
    )


def with_candidates(batch, example, lists, schema=RICH):
    """The example once for each list, which names its new candidates among all the batch's."""
    first, target = batch.example_offsets[example], batch.example_offsets[example + 1] - 1
    history = torch.arange(batch.units.item_offsets[first], batch.units.item_offsets[target])
    items = torch.cat([torch.cat([history, candidate_items(batch)[rows]]) for rows in lists])
    copies, counts = (
        take(batch, [example] * len(lists), schema),
        torch.tensor(list(map(len, lists))),
    )
    sizes = copies.units.item_offsets.diff()
    sizes[target_units(copies.example_offsets)] = counts.int()
    unit_offsets = offsets_of(sizes + schema.extra_tokens)
    listed, labels = _pick_items(batch, items, torch.cat(lists), offsets_of(counts), schema)
    return replace(
        copies,
        unit_offsets=unit_offsets,
        instance_offsets=unit_offsets[copies.example_offsets],
        units=replace(copies.units, item_offsets=offsets_of(sizes)),
        items=listed,
        labels=labels,
    )


def _pick(column, rows):
    if not isinstance(column, Lists):
        return column[rows]
    members, offsets = spans(column.offsets, rows)
    weights = None if column.weights is None else column.weights[members]
    return Lists(column.values[members], offsets, weights)


def _pick_items(batch, items, candidates, candidate_offsets, schema):
    short = {feature.name for feature in schema.features if feature.candidates_only}
    features = {
        name: _pick(column, candidates if name in short else items)
        for name, column in batch.items.features.items()
    }
    labels = {
        k: v[candidates] for k, v in vars(batch.labels).items() if k != "offsets" and v is not None
    }
    return (
        Items(batch.items.positions[items], batch.items.feedback[items], features),
        Labels(candidate_offsets, **labels),
    )

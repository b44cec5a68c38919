"""Each ablation takes away what it says, and leaves the depth."""

import pytest
import torch

from benchmarks.batches import SCHEMA
from ctxunits.model.export.samples import random_batch
from ctxunits.model.networks.unicon import layers
from tests.model.networks.samples import make_network

# Each unit has 3 tokens besides its items, and 3 context and user fields.
SHAPE = [[3, 2, 4]]


@pytest.mark.parametrize(
    ("structure", "expected"),
    [
        ("units", [[6, 5, 7], [18], [5, 7], [12]]),
        ("no_intra", [[18], [18], [12], [12]]),
        ("flat", [[18]] * 4),
        ("no_organization", [[9], [9], [6], [6]]),
        ("no_target_unit", [[6, 5, *[1] * 7], [18], [5, *[1] * 7], [12]]),
    ],
)
def test_the_segments_of_keys_in_each_layer(monkeypatch, structure, expected):
    attend, seen = layers.segment_attention, []

    def watched(queries, keys_values, query_offsets, key_offsets, **options):
        seen.append(key_offsets.diff().tolist())
        return attend(queries, keys_values, query_offsets, key_offsets, **options)

    monkeypatch.setattr(layers, "segment_attention", watched)
    make_network("unicon", SCHEMA, structure=structure, keep_by="recency")(
        random_batch(SHAPE, SCHEMA)
    )
    assert seen == expected


def test_without_organization_each_item_carries_its_units_other_tokens():
    network, batch = (
        make_network("unicon", SCHEMA, structure="no_organization"),
        random_batch(SHAPE, SCHEMA),
    )
    tokens, offsets = network.tokenizer(*network.tokenizer.embed(batch), batch.units.item_offsets)
    expected = [unit[:-3] + unit[-3:].sum(0) for unit in tokens.split(offsets.diff().tolist())]
    torch.testing.assert_close(network.tokenize(batch)[0], torch.cat(expected))


def test_random_pruning_keeps_other_units_each_time():
    network, batch = (
        make_network("unicon", SCHEMA, keep_by="random", gumbel_scale=0).eval(),
        random_batch([[2] * 30], SCHEMA),
    )
    assert not torch.equal(network(batch).click, network(batch).click)

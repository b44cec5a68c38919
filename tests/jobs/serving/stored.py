"""Ways to drive a history store with no server and no model."""

import random

import numpy as np

from ctxunits.pipelines.history_store.key_values import open_store
from ctxunits.pipelines.history_store.live import LiveHistory
from ctxunits.pipelines.history_store.loading import load
from ctxunits.pipelines.online.encoder import Encoder
from ctxunits.pipelines.online.lake_view import LakeView
from ctxunits.pipelines.stages.interleaving import example_rules


def encoder_of(config, lake):
    schema = config.features.to_schema(config.action_names)
    return Encoder(config, schema, example_rules(config), lake)


def worker_on(store, config, lake=None):
    """What one worker holds, once the store is loaded from the lake."""
    lake, opened = lake or config.output, open_store(str(store))
    load(opened, lake, config)
    return LiveHistory(encoder_of(config, LakeView(lake, config)), opened)


def inputs(encoded):
    """All that the network reads, but for item statistics, which advance only with the lake."""
    batch = encoded.batch
    items = {name: v for name, v in batch.items.features.items() if name != "item_statistics"}
    features = {
        name: column if isinstance(column, np.ndarray) else vars(column)
        for name, column in (batch.units.features | items).items()
    }
    layout = batch.example_ids, batch.units.item_offsets, batch.units.ages
    return features, layout, batch.items.positions, batch.items.feedback


def assert_same_inputs(first, second):
    np.testing.assert_equal(inputs(first), inputs(second))


def assert_store_catches_up(store, config, earlier, later, newer, requests):
    """The earlier lake with these rows, shuffled and repeated, encodes as the later lake does."""
    rows = [(name, row) for name, own in newer.items() for row in own]
    rows += rows[::3]
    random.Random(0).shuffle(rows)
    live = worker_on(store, config, earlier.files.store.lake)
    expected = list(map(encoder_of(config, later).encode, requests))

    def check():
        for request, wanted in zip(requests, expected, strict=True):
            assert_same_inputs(live.encode(request), wanted)

    for number, part in enumerate(rows[start::3] for start in range(3)):
        receipt = live.add({name: [row for own, row in part if own == name] for name in newer})
        for key in receipt.unfolded[number::3]:
            live.fold(key)
    check()
    check()  # From the encoded histories that the first stored.

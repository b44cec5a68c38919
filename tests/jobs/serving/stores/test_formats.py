"""A history store of each format version keeps its events."""

import shutil
from pathlib import Path

import pytest

from tests.jobs.serving.stored import assert_same_inputs, worker_on
from tests.jobs.serving.stores.make import EVENTS, config_in
from tests.jobs.shop import at


@pytest.mark.slow
@pytest.mark.parametrize("file", sorted(Path(__file__).parent.glob("v*")), ids=lambda f: f.stem)
def test_an_old_store_serves_its_histories_and_takes_new_events(file, tmp_path):
    live = worker_on(shutil.copy(file, tmp_path), config_in(tmp_path))
    order = {"orders": [{"uid": "ann", "sku": "tea", "ts": str(at(3, 9, 3))}]}
    for user, events, feedback in (("cy", {}, 0), ("ann", {}, 0b01), ("ann", order, 0b11)):
        live.add(events)
        request = {"fields": {"uid": user, "sku": "jam", "ts": str(at(3, 10))}}
        found = live.encode(request)
        assert_same_inputs(found, live.encoder.encode(request | {"history": EVENTS | events}))
        assert found.batch.items.feedback[-2] == feedback

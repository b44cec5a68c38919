import numpy as np
import pytest
import torch

from ctxunits.model.loader import to_jagged, to_padded
from ctxunits.pipelines.shards.gather import Gatherer
from tests.pipelines.shards.made import RULES, SCHEMA, make_units, to_timelines, unpack

GATHERER = Gatherer(to_timelines(make_units(0, users=2)), SCHEMA, RULES)
EVERY_EXAMPLE, NO_HISTORY, NO_EXAMPLE = np.arange(len(GATHERER)), np.array([0]), np.array([])


@pytest.fixture(params=[EVERY_EXAMPLE, NO_HISTORY, NO_EXAMPLE])
def batch(request):
    return GATHERER.batch(request.param).map(torch.from_numpy)


def test_padded_tensors_hold_each_example_and_zeros_beyond_it(batch):
    padded = to_padded(batch, SCHEMA)
    assert len(padded.history_mask) == len(batch)
    assert not padded.history_items["item_id"][~padded.history_item_mask].any()
    assert not padded.labels["exposed"][~padded.candidate_mask].any()
    for row, example in enumerate(unpack(batch)):
        units, real = padded.history_mask[row], padded.history_item_mask[row]
        items = [item for unit in example["history"] for item in unit["items"]]
        assert padded.ages[row][units].round().tolist() == [u["age"] for u in example["history"]]
        assert real.sum(1)[units].tolist() == [len(u["items"]) for u in example["history"]]
        assert padded.history_items["item_id"][row][real].tolist() == [i["item_id"] for i in items]
        assert padded.feedback[row][real].tolist() == [item["feedback"] for item in items]
        tags = [padded.history_items[f"tags{part}"][row][real] for part in ("", ".weights")]
        for item, ids, weights, length in zip(
            items, *tags, padded.history_items["tags.lengths"][row][real], strict=True
        ):
            assert list(zip(ids.tolist(), weights.tolist(), strict=True))[:length] == item["tags"]

        candidates, target = padded.candidate_mask[row], example["target"]
        ids = padded.candidates["item_id"][row][candidates]
        assert ids.tolist() == [item["item_id"] for item in target["items"]]
        assert padded.candidates["sales"][row][candidates].tolist() == example["sales"]
        actions = padded.labels["actions"][row][candidates]
        assert actions.tolist() == [labels["actions"] for labels in example["labels"]]
        query = padded.target["query"][row, : padded.target["query.lengths"][row]]
        assert query.tolist() == target["query"]


def test_jagged_values_stand_key_by_key_and_then_example_by_example(batch):
    jagged, expected = to_jagged(batch, SCHEMA), []
    names = ["domain", "query", "gender", "item_id", "category", "tags"]
    assert jagged["keys"] == [f"{part}.{name}" for name in names for part in ("history", "target")]
    for key in jagged["keys"]:
        part, name = key.split(".")
        for example in unpack(batch):
            units = example["history"] if part == "history" else [example["target"]]
            rows = units if name in names[:3] else [i for unit in units for i in unit["items"]]
            cells = [row[name] if isinstance(row[name], list) else [row[name]] for row in rows]
            expected.append([v if name == "tags" else (v, 1.0) for cell in cells for v in cell])
    assert jagged["lengths"].tolist() == list(map(len, expected))
    assert jagged["values"].tolist() == [v % 2**63 for bag in expected for v, _ in bag]
    assert jagged["weights"].tolist() == [weight for bag in expected for _, weight in bag]

"""What a candidate is told that it shares with its request and its history."""

import math
from itertools import pairwise

import torch

from ctxunits.model.export.samples import random_batch
from ctxunits.model.networks.matches import MatchEmbedding
from ctxunits.schemas.batch import Lists
from ctxunits.schemas.features import DOMAIN, ITEM_ID, MISSING_ID, Feature, FeatureSchema
from tests.model.networks.samples import SHAPE

SCHEMA = FeatureSchema(
    (
        ITEM_ID,
        Feature("brand", "item", "categorical"),
        Feature("title", "item", "text"),
        Feature("reaction", "item", "categorical", outcome=True),
        Feature("image", "item", "vector", width=3),
        DOMAIN,
        Feature("query", "context", "text"),
        Feature("liked_brand", "user", "categorical"),
        Feature("taste", "user", "vector", width=3),
    ),
    ("click", "order"),
)


def batch_of_few_ids():
    """Many of its ids agree, and some are missing."""
    batch, generator = random_batch(SHAPE, SCHEMA), torch.Generator().manual_seed(0)
    for column in (batch.items.features | batch.units.features).values():
        ids = column.values if isinstance(column, Lists) else column
        if not ids.is_floating_point():
            least = int(isinstance(column, Lists))
            ids.copy_(torch.randint(least, 4, ids.shape, generator=generator) * -(7**21))
    return batch


def ids_of(column, row):
    if isinstance(column, Lists):
        return column.values[column.offsets[row] : column.offsets[row + 1]].tolist()
    return [] if column[row] == MISSING_ID else [column[row].item()]


def plain_matches(batch, history, target, candidate):
    items, units, feedback = batch.items.features, batch.units.features, batch.items.feedback
    acted = [[[i for i in unit if feedback[i] >> a & 1] for unit in history] for a in range(2)]
    kinds = [[i for unit in kind for i in unit] for kind in (history, *acted)]
    kinds += [next(filter(None, reversed(kind)), []) for kind in acted]
    row = []
    for name in "item_id", "brand":
        own = ids_of(items[name], candidate)
        for kind in kinds:
            same = [i for i in kind if own and ids_of(items[name], i) == own]
            row.append(len(same) / max(len(kind), 1))
    query, liked = ids_of(units["query"], target), ids_of(units["liked_brand"], target)
    for name in "item_id", "brand", "title":
        counts = [sum(i in ids for i in ids_of(items[name], candidate)) for ids in (query, liked)]
        row += [*map(math.log1p, counts), min(counts[0] / max(len(query), 1), 1)]
    taste, image = units["taste"][target], items["image"][candidate]
    row.append(float(taste @ image / taste.norm() / image.norm()))

    def per_row(name, lists):
        own = ids_of(items[name], candidate)
        return sum(ids.count(i) for ids in lists for i in own) / max(len(lists), 1)

    row += [per_row("title", [ids_of(items["title"], i) for i in kind]) for kind in kinds]
    queries = [ids_of(units["query"], unit) for unit in range(target - len(history), target)]
    queries = list(filter(None, queries))
    for name in "item_id", "brand", "title":
        row += [per_row(name, queries), per_row(name, queries[-1:])]
    return row


def test_matches_are_those_of_a_plain_count():
    batch = batch_of_few_ids()
    units = [range(*bounds) for bounds in pairwise(batch.units.item_offsets.tolist())]
    expected = torch.tensor(
        [
            plain_matches(batch, units[first : end - 1], end - 1, candidate)
            for first, end in pairwise(batch.example_offsets.tolist())
            for candidate in units[end - 1]
        ]
    )
    assert expected.any(0).all()
    torch.testing.assert_close(MatchEmbedding(SCHEMA, 4, wide=True).columns(batch), expected)
    narrow = MatchEmbedding(SCHEMA, 4, wide=False).columns(batch)
    torch.testing.assert_close(narrow, expected[:, :20])


def test_a_match_that_training_never_saw_changes_nothing():
    embedding = MatchEmbedding(SCHEMA, 4, wide=True)
    seen, unseen = batch_of_few_ids(), batch_of_few_ids()
    seen.units.features["liked_brand"].fill_(5)
    with torch.no_grad():
        embedding.fit([seen])
    assert not torch.equal(embedding.columns(seen), embedding.columns(unseen))
    torch.testing.assert_close(embedding(unseen), embedding(seen))

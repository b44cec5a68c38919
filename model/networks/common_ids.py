"""Finds the ids that are common in training, whose vectors start as large as other fields'.

A cross of two ids that both start near zero has almost no gradient, and is never learned. A rare
id must start near zero all the same, since its random vector would be noise, or a means to
memorise it. Lists, the item id and the clock stay small too: their ids are common in a small log,
where large vectors for them would only hide the other fields.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ctxunits.model.networks.embeddings import (
    FieldEmbeddings,
    IdEmbedding,
    SharedTable,
    column_of,
    table_rows,
)
from ctxunits.model.networks.layout import candidate_items, target_units
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.derived import CLOCK
from ctxunits.schemas.features import ITEM_ID, MISSING_ID, Feature

LEAST_COUNT = 10
"""An id is common if the sample's targets hold it this many times."""
FEW_IDS = 16
"""A feature that is spread over more ids than this starts smaller, in proportion to their number.

With many, it all but names the item or the user. On RankLens, starting such features large cost
0.003 of validation AUC after two epochs.
"""


class CommonRows(NamedTuple):
    rows: Tensor
    scales: Tensor
    """The standard deviation of each one's first values."""


def common_rows(network: nn.Module, sample: Sequence[Batch[Tensor]]) -> dict[nn.Module, CommonRows]:
    """The rows of common ids in the network's tables, by table."""
    found: dict[nn.Module, CommonRows] = {}
    for fields in network.modules():
        if not isinstance(fields, FieldEmbeddings):
            continue
        for feature, encoder in zip(fields.features, fields.encoders.values(), strict=True):
            if feature.kind != "categorical" or feature in (ITEM_ID, *CLOCK):
                continue
            assert isinstance(encoder, IdEmbedding)
            table = encoder.table
            table = table.holder if isinstance(table, SharedTable) else table
            common = _common_in(torch.cat([_ids_in_targets(b, feature) for b in sample]), encoder)
            if table in found:
                common = CommonRows(*map(torch.cat, zip(found[table], common, strict=True)))
            found[table] = common
    return found


def _common_in(ids: Tensor, encoder: IdEmbedding) -> CommonRows:
    ids, counts = ids[ids != MISSING_ID].unique(return_counts=True)
    chance_of_a_pair = (counts / counts.sum()).square().sum()
    scale = encoder.common_scale * (FEW_IDS * chance_of_a_pair).clamp(max=1)
    rows = table_rows(ids[counts >= LEAST_COUNT], encoder.rows, encoder.salt)
    return CommonRows(rows, scale.expand(len(rows)))


def _ids_in_targets(batch: Batch[Tensor], feature: Feature) -> Tensor:
    """A feature's ids in the targets alone, since histories repeat one user's ids many times."""
    of_items = feature.scope == "item"
    rows = candidate_items(batch) if of_items else target_units(batch.example_offsets)
    column: Tensor = column_of(batch, feature)
    return column[rows]

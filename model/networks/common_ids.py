"""Finds the ids that are common in training, whose vectors start as large as other fields'.

A cross of two ids that both start near zero has almost no gradient, and is never learned. A rare
id must start near zero all the same, since its random vector would be noise, or a means to
memorise it. The item id and the clock stay small too: their ids are common in a small log, where
large vectors for them would only hide the other fields.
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
from ctxunits.model.networks.layout import candidate_items, ids_at, target_units
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.derived import CLOCK
from ctxunits.schemas.features import ITEM_ID, MISSING_ID, Feature

LEAST_COUNT = 10
"""An id is common if the sample's targets hold it this many times."""
FEW_IDS = 16
"""A feature that is spread over more ids than this starts smaller, in proportion to their number.

An id that is commoner than the rest, such as a frequent word, goes by its own share instead.
With many ids, a feature all but names the item or the user. On RankLens, starting such features
large cost 0.003 of validation AUC after two epochs.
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
            if not isinstance(encoder, IdEmbedding) or feature in (ITEM_ID, *CLOCK):
                continue
            table = encoder.table
            table = table.holder if isinstance(table, SharedTable) else table
            common = _common_in(torch.cat([_ids_in_targets(b, feature) for b in sample]), encoder)
            if table in found:
                common = CommonRows(*map(torch.cat, zip(found[table], common, strict=True)))
            found[table] = common
    return found


def _common_in(ids: Tensor, encoder: IdEmbedding) -> CommonRows:
    ids, counts = ids[ids != MISSING_ID].unique(return_counts=True)
    shares, is_common = counts / counts.sum(), counts >= LEAST_COUNT
    chance_of_a_pair = shares.square().sum()
    scales = encoder.common_scale * (FEW_IDS * shares.maximum(chance_of_a_pair)).clamp(max=1)
    return CommonRows(table_rows(ids[is_common], encoder.rows, encoder.salt), scales[is_common])


def _ids_in_targets(batch: Batch[Tensor], feature: Feature) -> Tensor:
    """A feature's ids in the targets alone, since histories repeat one user's ids many times."""
    of_items = feature.scope == "item"
    rows = candidate_items(batch) if of_items else target_units(batch.example_offsets)
    return ids_at(column_of(batch, feature), rows)[0]

"""LightGBM on the flat table of candidates: the baseline that a network has to beat."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from ctxunits.model.networks.heads import HeadConfig
from ctxunits.model.networks.options import require_positive, with_options
from ctxunits.model.networks.tasks import RowWeights
from ctxunits.model.training.metrics import Metrics, ScoredRows
from ctxunits.model.training.reports import ROW
from ctxunits.model.training.splits import Part, Split
from ctxunits.pipelines.shards.flat import feature_columns
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.errors import ConfigError, InputError
from ctxunits.schemas.features import FeatureSchema
from ctxunits.schemas.training import Training

LIGHTGBM = "lightgbm"
MOST_CATEGORIES, LEAST_ROWS = 250, 20
"""Only a feature's commonest values are told apart, since trees memorise rare ones."""
_OURS = ("heads", "rounds", "patience")
"""The options that are not LightGBM's own parameters."""


@dataclass(frozen=True)
class BoostingConfig:
    heads: HeadConfig = field(default_factory=HeadConfig)
    """The first action is predicted, under its `given`, `row_weight` and `position_input`."""
    rounds: int = 2_000
    patience: int = 50
    """Rounds without a better validation log loss before stopping."""
    learning_rate: float = 0.05
    num_leaves: int = 31
    min_data_in_leaf: int = 50
    feature_fraction: float = 0.8
    lambda_l2: float = 10.0

    def __post_init__(self) -> None:
        require_positive(self, "rounds", "patience", "learning_rate")
        if not 2 <= self.num_leaves <= 2**17:
            raise ValueError("num_leaves must be from 2 to 131,072")
        if not 0 < self.feature_fraction <= 1:
            raise ValueError("feature_fraction must be above 0 and at most 1")


def boosting_config(training: Training) -> BoostingConfig:
    if not find_spec("lightgbm"):
        raise ConfigError("lightgbm is not installed; install ctxunits[lightgbm]")
    options = {key: value for key, value in training.options.items() if key != "embeddings"}
    config: BoostingConfig = with_options(BoostingConfig(), options)
    return config


class _Table(NamedTuple):
    """The judged candidates of a part."""

    features: pa.Table
    """Ids are int64, and all else is float32."""
    labels: NDArray[np.bool_]
    weights: NDArray[np.float32]
    requests: NDArray[np.int64]


def train_boosted(lake: str, training: Training, split: Split) -> tuple[Metrics, Metrics]:
    """Trains until validation stalls, and measures the validation and test parts.

    All three parts are held in memory.
    """
    import lightgbm

    config, schema = boosting_config(training), Snapshot.open(lake, split.train.days).schema
    train, valid, test = (
        _read(lake, part, schema, config.heads, training.max_units)
        for part in (split.train, split.valid, split.test)
    )
    common = {
        place: _common_values(column)
        for place, column in enumerate(train.features.columns)
        if column.type == pa.int64()
    }

    def matrix(table: _Table) -> NDArray[np.float32]:
        columns = (
            pc.index_in(column, common[place]) if place in common else column
            for place, column in enumerate(table.features.columns)
        )
        return np.stack([column.to_numpy().astype(np.float32) for column in columns], axis=1)

    fitted, watched = (
        lightgbm.Dataset(matrix(t), t.labels, weight=t.weights, categorical_feature=list(common))
        for t in (train, valid)
    )
    parameters = {key: value for key, value in vars(config).items() if key not in _OURS} | {
        "objective": "binary",
        "seed": training.seed,
        "deterministic": True,
        "force_row_wise": True,
        "num_threads": torch.get_num_threads(),
        "verbosity": -1,
    }
    stopping = lightgbm.early_stopping(config.patience, verbose=False)
    trees = lightgbm.train(parameters, fitted, config.rounds, [watched], callbacks=[stopping])
    on_valid, on_test = (
        _measure(t, trees.predict(matrix(t), raw_score=True)) for t in (valid, test)
    )
    return on_valid, on_test


def _read(
    lake: str,
    part: Part,
    schema: FeatureSchema,
    heads: HeadConfig,
    max_units: int | None,
) -> _Table:
    task = heads.tasks(schema.actions)[0]
    weigh = RowWeights(heads.row_weight, schema) if heads.row_weight else None
    tables = []
    for batch in part.of(task.name).loader(lake, schema=schema, max_units=max_units, shuffle=False):
        arrays, judged = batch.map(Tensor.numpy), task.judged(batch.labels).numpy()
        labels = arrays.labels
        columns = [column for *_, column in feature_columns(arrays, schema, {})]
        columns += [pa.array(labels.positions, pa.float32())] * heads.position_input
        scalars = [scalar for column in columns for scalar in _scalars(column)]
        if weigh:
            weigh.check(batch)
        weights = weigh(batch).numpy() if weigh else np.ones(len(judged), np.float32)
        requests = arrays.request_keys.repeat(np.diff(labels.offsets))
        features = pa.table(scalars, names=[str(place) for place in range(len(scalars))])
        of_rows = (values[judged] for values in (labels.actions[:, task.column], weights, requests))
        tables.append((features.filter(judged), *of_rows))
    if not sum(len(table[0]) for table in tables):
        raise InputError(f"{lake}: {part} has no unmasked label of {task.name}")
    features, *others = zip(*tables, strict=True)
    return _Table(pa.concat_tables(features), *map(np.concatenate, others))


def _scalars(column: pa.Array) -> Sequence[pa.Array]:
    """The column, or for a list, which a tree cannot split, its first member and its length."""
    if not pa.types.is_list(column.type):
        return [column]
    lengths = column.value_lengths()
    firsts = pc.if_else(pc.greater(lengths, 0), column.offsets[:-1], None)
    return [column.values.take(firsts), lengths.cast(pa.float32())]


def _common_values(column: pa.ChunkedArray) -> pa.Array:
    counts = pc.value_counts(column.drop_null()).sort("descending", by="counts")[:MOST_CATEGORIES]
    return counts.field("values").filter(pc.greater_equal(counts.field("counts"), LEAST_ROWS))


def _measure(table: _Table, logits: Any) -> Metrics:
    rows = np.zeros(len(table.labels), ROW)
    rows["request"], rows["label"], rows["with_position"] = table.requests, table.labels, logits
    with ScoredRows(ROW) as scored:
        scored.add(rows)
        return scored.measure("with_position", ("overall",))["overall"][0]

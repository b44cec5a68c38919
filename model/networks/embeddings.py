"""Turns each feature of a batch into a vector, the same way for every network.

Shapes: N rows, e embedding size; the rest as in `schemas.batch`.
"""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctxunits.model.kernels.segments import lengths_of, segment_ids
from ctxunits.model.networks.crosses import CrossEmbedding, Embedded
from ctxunits.model.networks.matches import MatchEmbedding
from ctxunits.model.networks.options import added_option, require_positive
from ctxunits.schemas.batch import Batch, Lists
from ctxunits.schemas.errors import ConfigError
from ctxunits.schemas.features import ID_KINDS, ITEM_ID, MISSING_ID, Feature, FeatureSchema

# Small, so that an id which training never saw says next to nothing.
TABLE_INIT_STD = 0.01
FIT_ROWS = 200_000
OLDEST_SECONDS = 1.5 * 365 * 86_400
"""Older units and events are embedded as if of this age."""

MATCHES = Feature("<matches>", "item", "numeric", candidates_only=True)
"""The field that `MatchEmbedding` computes. Its column is the whole batch."""
CROSSES = Feature("<crosses>", "item", "numeric", candidates_only=True)
"""The field that `CrossEmbedding` computes. Its column is the other fields."""

Weights = Literal["logarithms", "counts", "similarities"]


@dataclass(frozen=True)
class EmbeddingConfig:
    size: int = 16
    item_rows: int = 2**17
    """The rows of the item id's table. Ids share a row when their hashes agree modulo the size."""
    rows: int = 2**15
    """The rows of any other table."""
    tables: dict[str, int] = field(default_factory=dict)
    """The rows of single features' tables, by name."""
    shared: tuple[str, ...] = ()
    """Features with too many ids for a table each. They share one, of `shared_rows`."""
    shared_rows: int = 2**21
    weights: dict[str, Weights] = field(default_factory=dict)
    """How the weights of single id lists are read, by name. See `ListEmbedding`."""
    number_bins: int = 8
    common_scale: float = added_option(0.3, formerly=0.0)
    """The standard deviation of the first vectors of common ids. At 0 they start like the rest."""
    matches: bool = added_option(True, formerly=False)
    """Whether candidates have a field that says what they share with the request and history."""
    wide_matches: bool = added_option(True, formerly=False)
    """Whether that field also covers the lists of history's items, and history's requests."""
    crosses: bool = added_option(True, formerly=False)
    """Whether candidates have a field of their products with the request and history."""

    def __post_init__(self) -> None:
        require_positive(self, "size", "number_bins")
        if min(self.item_rows, self.rows, self.shared_rows, *self.tables.values()) < 2:
            raise ValueError("a table needs at least 2 rows")

    def rows_for(self, feature: Feature) -> int:
        default = self.item_rows if feature.name == ITEM_ID.name else self.rows
        return self.tables.get(feature.name, default)


def table_rows(hashes: Tensor, rows: int, salt: int = 0) -> Tensor:
    """Each hashed id's row in a table. Row 0 is kept for a missing value."""
    salted = hashes ^ salt if salt else hashes
    return torch.where(hashes == MISSING_ID, 0, salted % (rows - 1) + 1)


class Table(nn.Embedding):
    """An embedding table with sparse gradients."""

    def __init__(self, rows: int, size: int) -> None:
        super().__init__(rows, size, sparse=True)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=TABLE_INIT_STD)

    def forward(self, input: Tensor) -> Tensor:
        # The compiler has no kernel for a sparse lookup, and export needs no gradient.
        return F.embedding(input, self.weight, sparse=torch.is_grad_enabled())


class SharedTable(nn.Module):
    """Reads a table that another module holds, so that it is stored and trained once."""

    def __init__(self, table: nn.Module) -> None:
        super().__init__()
        self._hidden = (table,)

    @property
    def holder(self) -> nn.Module:
        """The table itself."""
        table = self._hidden[0]
        return table.holder if isinstance(table, SharedTable) else table

    def forward(self, rows: Tensor) -> Tensor:
        vectors: Tensor = self._hidden[0](rows)
        return vectors


class IdEmbedding(nn.Module):
    def __init__(self, feature: Feature, config: EmbeddingConfig, shared: nn.Module | None) -> None:
        super().__init__()
        self.table: nn.Module
        if shared is not None and feature.name in config.shared:
            # The salt keeps user 7 and shop 7 on different rows.
            self.rows, self.salt = config.shared_rows, zlib.crc32(feature.name.encode())
            self.table = SharedTable(shared)
        else:
            self.rows, self.salt = config.rows_for(feature), 0
            self.table = Table(self.rows, config.size)
        self.common_scale = config.common_scale

    def forward(self, hashes: Tensor) -> Tensor:
        vectors: Tensor = self.table(table_rows(hashes, self.rows, self.salt))
        return vectors


class ListEmbedding(IdEmbedding):
    """The mean of a list's vectors, each scaled by the signed logarithm of its weight.

    Weights that are `counts` take a tenth of that, and `similarities` are only clamped to ±1.
    """

    def __init__(self, feature: Feature, config: EmbeddingConfig, shared: nn.Module | None) -> None:
        super().__init__(feature, config, shared)
        self.weights = config.weights.get(feature.name, "logarithms")

    def members(self, lists: Lists[Tensor]) -> Tensor:
        vectors = super().forward(lists.values)
        if lists.weights is None:
            return vectors
        weights = lists.weights.nan_to_num()
        if self.weights == "similarities":
            return vectors * weights.clamp(-1, 1)[:, None]
        logs = weights.sign() * weights.abs().log1p()
        return vectors * (logs / 10 if self.weights == "counts" else logs)[:, None]

    def forward(self, lists: Lists[Tensor]) -> Tensor:  # type: ignore[override]
        vectors, lengths = self.members(lists), lengths_of(lists.offsets)
        list_ids = segment_ids(lists.offsets, vectors.shape[0])
        sums = vectors.new_zeros(lengths.shape[0], vectors.shape[1]).index_add(0, list_ids, vectors)
        return sums / lengths.clamp(min=1)[:, None]


class NumberEmbedding(nn.Module):
    """A piecewise-linear function of each column, with its knots at the training quantiles.

    It works on signed logarithms, so the last bin of a heavy tail still tells values apart.
    Infinities count as the extremes, and a missing value has a weight of its own.
    """

    knots: Tensor  # [width, bins + 1]

    def __init__(self, width: int, bins: int, size: int) -> None:
        super().__init__()
        self.register_buffer("knots", torch.linspace(0, bins, bins + 1).repeat(width, 1))
        self.projection = nn.Linear(width * (bins + 1), size, bias=False)

    def forward(self, numbers: Tensor) -> Tensor:
        logs = self._logs(numbers)[:, :, None]
        filled = (logs - self.knots[:, :-1]) / self.knots.diff().clamp(min=1e-6)
        filled = (filled.clamp(0, 1) - 0.5).nan_to_num()
        vectors: Tensor = self.projection(torch.cat([filled, logs.isnan()], dim=2).flatten(1))
        return vectors

    def fit(self, numbers: Tensor) -> None:
        levels = torch.linspace(0, 1, self.knots.shape[1], device=numbers.device)
        for knots, column in zip(self.knots, self._logs(numbers).T, strict=True):
            values = column[column.isfinite()]
            if len(values):
                # Half by rows and half by distinct values, lest a common value take every knot.
                knots.copy_((values.quantile(levels) + values.unique().quantile(levels)) / 2)

    def _logs(self, numbers: Tensor) -> Tensor:
        numbers = numbers[:, None] if numbers.dim() == 1 else numbers
        return numbers.sign() * numbers.abs().log1p()


class VectorEmbedding(nn.Module):
    """A pretrained vector, standardised as in training and passed through an MLP."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * size), nn.GELU(), nn.Linear(4 * size, size), nn.LayerNorm(size)
        )

    def forward(self, vectors: Tensor) -> Tensor:
        standard = (vectors.reshape(-1, len(self.mean)) - self.mean) / self.deviation
        embedded: Tensor = self.mlp(standard.nan_to_num().clamp(-10, 10))
        return embedded

    def fit(self, vectors: Tensor) -> None:
        vectors = vectors.reshape(-1, len(self.mean))
        whole = vectors[vectors.isfinite().all(1)]
        if len(whole) > 1:
            self.mean.copy_(whole.mean(0))
            self.deviation.copy_(whole.std(0).clamp(min=1e-6))


class FeedbackEmbedding(nn.Linear):
    """A linear map of the actions that an item got, which come as the bits of one integer."""

    def forward(self, input: Tensor) -> Tensor:
        bits = input[:, None] >> torch.arange(self.in_features, device=input.device)
        return super().forward((bits & 1).to(self.weight.dtype))


def encoder_for(feature: Feature, config: EmbeddingConfig, shared: nn.Module | None) -> nn.Module:
    match feature.kind:
        case "categorical":
            return IdEmbedding(feature, config, shared)
        case "ids" | "text":
            return ListEmbedding(feature, config, shared)
        case "numeric":
            return NumberEmbedding(feature.width, config.number_bins, config.size)
        case "vector":
            return VectorEmbedding(feature.width, config.size)


class FieldEmbeddings(nn.Module):
    """Embeds features that have the same rows, as [N, fields, e]."""

    def __init__(
        self, features: Sequence[Feature], config: EmbeddingConfig, shared: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.features = tuple(features)
        self.size = config.size
        self.encoders = nn.ModuleDict(
            {_key(f): encoder_for(f, config, shared) for f in self.features}
        )

    @property
    def width(self) -> int:
        return len(self.features) * self.size

    def add(self, feature: Feature, encoder: nn.Module) -> None:
        self.features += (feature,)
        self.encoders[_key(feature)] = encoder

    def forward(self, columns: Mapping[str, Any], rows: int, device: torch.device) -> Tensor:
        if not self.features:
            return torch.zeros(rows, 0, self.size, device=device)
        pairs = zip(self.features, self.encoders.values(), strict=True)
        return torch.stack([encode(columns[feature.name]) for feature, encode in pairs], dim=1)

    def at(self, batch: Batch[Tensor], rows: Tensor) -> Tensor:
        """The fields of some rows only, and with the field axis first: [fields, N, e]."""
        fields = []
        for feature, encode in zip(self.features, self.encoders.values(), strict=True):
            column = column_of(batch, feature)
            if isinstance(column, Tensor):
                fields.append(encode(column.index_select(0, rows)))
            else:  # Picking lists first would have to wait for their size.
                fields.append(encode(column).index_select(0, rows))
        return (
            torch.stack(fields)
            if fields
            else batch.units.ages.new_zeros(0, rows.shape[0], self.size)
        )

    @torch.no_grad()
    def fit(self, sample: Sequence[Batch[Tensor]]) -> None:
        for feature, encoder in zip(self.features, self.encoders.values(), strict=True):
            if isinstance(encoder, NumberEmbedding | VectorEmbedding):
                values = torch.cat([column_of(batch, feature) for batch in sample])
                encoder.fit(values[:: 1 + len(values) // FIT_ROWS])
            elif isinstance(encoder, MatchEmbedding):
                encoder.fit(sample)


def column_of(batch: Batch[Tensor], feature: Feature) -> Any:
    return (batch.items if feature.scope == "item" else batch.units).features[feature.name]


def require_features(
    option: str, names: Iterable[str], among: Iterable[Feature], what: str
) -> None:
    if unknown := set(names) - {feature.name for feature in among}:
        raise ConfigError(f"{option}: no {what} is named {min(unknown)!r}")


def _key(feature: Feature) -> str:
    """The name of a feature's module, which may hold no dot, nor be the name of a method."""
    return "of_" + quote(feature.name).replace(".", "%2E")


class Fields(NamedTuple):
    item: Tensor  # [I, fields, e]
    candidate: Tensor  # [C, fields, e]: what only candidates have
    context: Tensor  # [U, fields, e]
    user: Tensor  # [U, fields, e]


class Embeddings(nn.Module):
    def __init__(self, schema: FeatureSchema, config: EmbeddingConfig) -> None:
        super().__init__()
        of_ids = [f for f in schema.features if f.kind in ID_KINDS]
        weighted = [f for f in schema.features if f.weighted]
        require_features("embeddings.tables", config.tables, schema.features, "feature")
        require_features("embeddings.shared", config.shared, of_ids, "feature of ids")
        require_features("embeddings.weights", config.weights, weighted, "weighted list")
        self.shared = shared = Table(config.shared_rows, config.size) if config.shared else None
        of_items = schema.of("item")
        self.item = FieldEmbeddings([f for f in of_items if not f.candidates_only], config, shared)
        self.candidate = FieldEmbeddings([f for f in of_items if f.candidates_only], config, shared)
        if config.matches:
            self.candidate.add(MATCHES, MatchEmbedding(schema, config.size, config.wide_matches))
        if config.crosses:
            self.candidate.add(CROSSES, CrossEmbedding(schema, config.size))
        self.context = FieldEmbeddings(schema.of("context"), config, shared)
        self.user = FieldEmbeddings(schema.of("user"), config, shared)

    def forward(self, batch: Batch[Tensor]) -> Fields:
        items, units, device = batch.items, batch.units, batch.unit_offsets.device
        item = self.item(items.features, items.positions.shape[0], device)
        context = self.context(units.features, units.ages.shape[0], device)
        user = self.user(units.features, units.ages.shape[0], device)
        return Fields(item, self._own(batch, Embedded(batch, item, context, user)), context, user)

    def of_candidates(self, batch: Batch[Tensor]) -> Tensor:
        """`Fields.candidate` alone. Only for the crosses are all items and units embedded."""
        if CROSSES in self.candidate.features:
            return self.forward(batch).candidate
        return self._own(batch, None)

    def _own(self, batch: Batch[Tensor], embedded: Embedded | None) -> Tensor:
        columns = batch.items.features | {MATCHES.name: batch, CROSSES.name: embedded}
        rows, device = batch.labels.exposed.shape[0], batch.unit_offsets.device
        fields: Tensor = self.candidate(columns, rows, device)
        return fields

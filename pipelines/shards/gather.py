"""The gather: timelines to packed batches, with the future hidden.

Training, `dump` and serving all read examples through it.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numba import njit

from ctxunits.pipelines.shards.columns import NEVER, Coded, Values, decode, take_runs
from ctxunits.pipelines.shards.derived import count_history, stored_schema, with_rates
from ctxunits.pipelines.shards.examples import NOT_SHOWN, find_examples
from ctxunits.pipelines.shards.history import UnitArrays
from ctxunits.pipelines.shards.join import Joined
from ctxunits.pipelines.shards.repeats import find_originals
from ctxunits.pipelines.shards.runs import AHEAD, Array, Runs, copy_runs, prefetch
from ctxunits.pipelines.shards.timelines import ExampleRules, Timelines
from ctxunits.pipelines.shards.visibility import ItemArrays, Selection
from ctxunits.schemas.batch import UNKNOWN_POSITION, Batch, Items, Labels, Units
from ctxunits.schemas.derived import ACTIVITY, HISTORY_COUNTS_PREFIX, ITEM_STATISTICS
from ctxunits.schemas.features import DOMAIN, ITEM_ID, FeatureSchema


class Gatherer:
    """Makes batches of the examples in some timelines. Several threads may use one at once.

    Examples are numbered in the order of their units. A feature that the tables lack is missing.
    """

    def __init__(
        self,
        timelines: Timelines | Joined | Sequence[Timelines | Joined],
        schema: FeatureSchema,
        rules: ExampleRules,
    ) -> None:
        joined = Joined.of(timelines)
        self.schema = schema
        self.units = units = UnitArrays(joined, rules)
        self.items = items = ItemArrays(joined.items, units, schema.actions)
        self.examples = find_examples(units, items)
        self.indexed: Array = np.arange(len(self))
        """The examples' numbers, in the order in which the indexes of the parts list them."""
        if joined.order is not None:
            self.indexed = np.argsort(joined.order[self.examples.units], kind="stable")

        stored = stored_schema(schema)
        self._unit_features = {
            feature.name: units.domains if feature == DOMAIN else units.columns.feature(feature)
            for feature in stored.features
            if feature.scope != "item"
        }
        if isinstance(activity := self._unit_features.get(ACTIVITY), Coded):
            # Once here, since a unit enters many histories.
            tallies = np.asarray(decode(activity.table, activity.codes))
            self._unit_features[ACTIVITY] = with_rates(tallies, len(schema.actions))
        self._item_features = {
            feature.name: items.ids if feature == ITEM_ID else items.columns.feature(feature)
            for feature in stored.of("item")
            if not feature.outcome and not feature.candidates_only
        }
        self._candidate_features = {
            feature.name: items.columns.coded(feature)
            for feature in stored.of("item")
            if feature.candidates_only
        }
        self._outcomes: dict[str, tuple[Coded, Array]] = {
            feature.name: (
                items.columns.coded(feature),
                items.columns.numbers(f"known.{feature.name}", np.int64, NEVER),
            )
            for feature in stored.of("item")
            if feature.outcome
        }
        self._label_outcomes = [self._outcomes[f.name][0] for f in schema.numeric_outcomes]
        self._counts = [f.name for f in schema.features if f.name.startswith(HISTORY_COUNTS_PREFIX)]
        if self._counts:
            shown = np.repeat(~units.columns.numbers("event", np.bool_), units.rows)
            self._shown = shown if items.order is None else shown[items.order]
        self._delays = items.columns.numbers("delay", np.float32, np.nan)
        # The arrays above are copies, so the tables can go.
        del units.columns, items.columns

    def __len__(self) -> int:
        return len(self.examples.ids)

    def batch(self, indices: Array | None = None, originals: bool = False) -> Batch[Array]:
        """Those examples in that order, or all of them, and if asked their units' `originals`."""
        indices = self._indices(indices)
        targets = self.examples.units[indices]
        times = self.units.times[targets]
        offsets, candidates = self._candidates(indices)
        selection = self._select(targets, times, offsets, candidates)
        extra = self.schema.extra_tokens
        unit_offsets = np.arange(0, extra * len(selection.item_offsets), extra, dtype=np.int32)
        unit_offsets += selection.item_offsets
        positions = copy_runs(self.items.positions, selection.items)
        positions[selection.candidates] = UNKNOWN_POSITION
        unit_features = {
            name: take_runs(column, selection.units) for name, column in self._unit_features.items()
        }
        known = self._outcomes_known(selection, times)
        repeats = find_originals(selection, self._numbers, [*known.values()]) if originals else None
        batch = Batch(
            example_ids=self.examples.ids[indices],
            request_keys=self.examples.request_keys[indices],
            times=times,
            example_offsets=selection.example_offsets,
            unit_offsets=unit_offsets,
            instance_offsets=unit_offsets[selection.example_offsets],
            units=Units(selection.item_offsets, selection.ages, unit_features, repeats),
            items=Items(positions, selection.feedback, self._take_items(selection, known)),
            labels=self._labels(indices, offsets, candidates),
        )
        if self._counts:
            shown, actions = copy_runs(self._shown, selection.items), len(self.schema.actions)
            for name in self._counts:
                batch.items.features[name] = count_history(batch, name, shown, actions)
        return batch

    def select(self, indices: Array) -> Selection:
        """Which units and rows those examples are made of."""
        targets = self.examples.units[indices]
        return self._select(targets, self.units.times[targets], *self._candidates(indices))

    def candidate_rows(self, indices: Array | None = None) -> Array:
        """The row in `items` of each candidate of those examples, in the order of their batch."""
        _, candidates = self._candidates(self._indices(indices))
        return self.table_rows(copy_runs(self.examples.rows, candidates))

    def table_rows(self, rows: Array) -> Array:
        """Where rows of a selection, or of `examples`, are in the `items` table."""
        return rows if self.items.order is None else self.items.order[rows]

    def _indices(self, indices: Array | None) -> Array:
        return np.arange(len(self)) if indices is None else np.asarray(indices, np.int64)

    def _candidates(self, indices: Array) -> tuple[Array, Runs]:
        starts = self.examples.offsets[:-1][indices]
        runs = Runs.end_to_end(starts, self.examples.offsets[1:][indices] - starts)
        return runs.offsets(), runs

    def _select(self, targets: Array, times: Array, offsets: Array, candidates: Runs) -> Selection:
        rows = copy_runs(self.examples.rows, candidates)
        return self.items.select(self.units.histories(targets), targets, times, offsets, rows)

    @cached_property
    def _numbers(self) -> Array:
        return np.arange(len(self.units.times))

    def _outcomes_known(self, selection: Selection, times: Array) -> dict[str, Array]:
        """Whether each item's value of each outcome is known at its example's time."""
        if not self._outcomes:
            return {}
        item_times = np.repeat(times, np.diff(selection.item_offsets[selection.example_offsets]))
        return {
            name: copy_runs(known, selection.items) < item_times
            for name, (_, known) in self._outcomes.items()
        }

    def _take_items(self, selection: Selection, known: dict[str, Array]) -> dict[str, Values]:
        runs = selection.items
        features = {name: take_runs(column, runs) for name, column in self._item_features.items()}
        for name, column in self._candidate_features.items():
            features[name] = decode(column.table, column.codes[selection.candidate_rows])
        if ITEM_STATISTICS in features:
            tallies = np.asarray(features[ITEM_STATISTICS])
            features[ITEM_STATISTICS] = with_rates(tallies, len(self.schema.actions))
        for name, (column, _) in self._outcomes.items():
            codes = np.where(known[name], copy_runs(column.codes, runs), -1)
            codes[selection.candidates] = -1
            features[name] = decode(column.table, codes)
        return features

    def _labels(self, indices: Array, offsets: Array, candidates: Runs) -> Labels[Array]:
        items, examples = self.items, self.examples
        rows = copy_runs(examples.shown_rows, candidates)
        exposed, exposure_known, positions, actions, known, delays = _look_up_labels(
            rows,
            offsets,
            examples.pooled.take(indices),
            (items.positions, items.feedback, items.closed, self._delays),
            len(self.schema.actions),
        )
        outcomes = [
            np.asarray(decode(column.table, np.where(rows == NOT_SHOWN, -1, column.codes[rows])))
            for column in self._label_outcomes
        ]
        stacked = np.stack(outcomes, axis=1) if outcomes else None
        return Labels(offsets, exposed, exposure_known, positions, actions, known, delays, stacked)


@njit(cache=True, nogil=True)
def _look_up_labels(
    rows: Array, offsets: Array, pooled: Array, columns: tuple[Array, ...], action_count: int
) -> tuple[Array, Array, Array, Array, Array, Array]:
    """The fields of `Labels` that follow its offsets, up to the delays."""
    row_positions, feedback, closed, row_delays = columns
    positions, delays = np.empty(len(rows), np.int16), np.empty(len(rows), np.float32)
    taken, settled = np.empty(len(rows), np.int16), np.empty(len(rows), np.int16)
    exposure_known = np.empty(len(rows), np.bool_)
    for example in range(len(pooled)):
        coming = rows[offsets[min(example + AHEAD, len(pooled) - 1)]]
        prefetch(row_positions, coming)
        prefetch(row_delays, coming)
        prefetch(feedback, coming)
        prefetch(closed, coming)
        for place in range(np.uint64(offsets[example]), np.uint64(offsets[example + 1])):
            exposure_known[place] = pooled[example]
            if rows[place] == NOT_SHOWN:
                positions[place], delays[place] = UNKNOWN_POSITION, np.nan
                taken[place] = settled[place] = 0
            else:
                row = np.uint64(rows[place])
                positions[place], delays[place] = row_positions[row], row_delays[row]
                taken[place], settled[place] = feedback[row], closed[row]
    actions, known = _bits(taken, action_count), _bits(settled, action_count)
    return rows != NOT_SHOWN, exposure_known, positions, actions, known, delays


@njit
def _bits(numbers: Array, count: int) -> Array:
    bits = np.empty((len(numbers), count), np.bool_)
    for bit in range(count):
        for row in range(len(numbers)):
            bits[row, bit] = numbers[row] >> bit & 1
    return bits

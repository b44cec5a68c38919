"""Exact ranking metrics of any number of rows, in bounded memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import IO, Any, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.void]

ROWS_IN_MEMORY = 4_000_000
SAMPLED_PER_READ = 1_000


class Metrics(TypedDict):
    """The metrics of some rows. One is None where it is undefined, as an AUC of one class is."""

    auc: float | None
    gauc: float | None
    logloss: float
    calibration: float | None
    """Predicted positives over observed ones."""
    rows: int
    positives: int


class ScoredRows:
    """Labelled rows with scores, kept in a temporary file until they are measured.

    The rows are structured arrays with the fields `request` and `label`, float32 logits, and
    integers to group by. A request's rows may come in any order, and share their groups.
    """

    def __init__(self, dtype: np.dtype[np.void], rows_in_memory: int = ROWS_IN_MEMORY) -> None:
        self._dtype, self._rows_in_memory = dtype, rows_in_memory
        self._count = 0

    def __enter__(self) -> Self:
        self._file = TemporaryFile()
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return self._count

    def add(self, rows: Rows) -> None:
        self._file.write(rows.tobytes())
        self._count += len(rows)

    def measure(self, score: str, groupings: tuple[str, ...]) -> dict[str, dict[int, Metrics]]:
        """The metrics of one score, for each value of each grouping field."""
        sums: dict[str, _Sums] = {name: _Sums() for name in groupings}
        parts = -(-self._count // self._rows_in_memory)
        sample = np.concatenate([_sample(rows[score]) for rows in self._read()])
        edges = np.quantile(sample, np.arange(1, parts) / parts)
        for rows in self._partition(parts, lambda rows: np.searchsorted(edges, rows[score])):
            for name in groupings:
                sums[name].add_next_scores(rows[name], rows[score], rows["label"])
        for rows in self._partition(parts, lambda rows: rows["request"] % parts):
            _, first, positives, negatives, wins = _pairs(
                rows["request"], rows[score], rows["label"]
            )
            mixed = (positives > 0) & (negatives > 0)
            sizes = (positives + negatives)[mixed]
            aucs = wins[mixed] / (positives * negatives)[mixed]
            for name in groupings:
                sums[name].add(rows[name][first[mixed]], gauc=aucs * sizes, gauc_rows=sizes)
        return {name: sums[name].metrics() for name in groupings}

    def _read(self) -> Iterator[Rows]:
        self._file.seek(0)
        while stored := self._file.read(self._rows_in_memory * self._dtype.itemsize):
            yield np.frombuffer(stored, self._dtype)

    def _partition(self, parts: int, part_of: Callable[[Rows], NDArray[Any]]) -> Iterator[Rows]:
        """The rows of part 0, then those of part 1, and so on."""
        with ExitStack() as stack:
            files: list[IO[bytes]] = [stack.enter_context(TemporaryFile()) for _ in range(parts)]
            for rows in self._read():
                part = part_of(rows)
                ends = np.bincount(part, minlength=parts).cumsum()[:-1]
                for file, piece in zip(files, np.split(rows[part.argsort()], ends), strict=True):
                    file.write(piece.tobytes())
            for file in files:
                if file.tell():
                    file.seek(0)
                    yield np.frombuffer(file.read(), self._dtype)


class _Sums:
    """What the metrics of each group are made of."""

    def __init__(self) -> None:
        self._groups: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))

    def add(self, groups: NDArray[Any], **values: NDArray[Any]) -> None:
        distinct, index = np.unique(groups, return_inverse=True)
        for name, value in values.items():
            for group, total in zip(distinct, np.bincount(index, value), strict=True):
                self._groups[int(group)][name] += float(total)

    def add_next_scores(
        self, groups: NDArray[Any], logits: NDArray[Any], labels: NDArray[np.bool_]
    ) -> None:
        """Adds rows to their groups' sums. They must all score above the rows added before."""
        distinct, _, positives, negatives, wins = _pairs(groups, logits, labels)
        beaten = np.array([self._groups[int(group)]["negatives"] for group in distinct])
        self.add(distinct, wins=wins + positives * beaten, positives=positives, negatives=negatives)
        logits = logits.astype(np.float64)
        losses = np.logaddexp(0, np.where(labels, -logits, logits))
        self.add(groups, loss=losses, predicted=np.exp(-np.logaddexp(0, -logits)))

    def metrics(self) -> dict[int, Metrics]:
        return {
            group: Metrics(
                auc=_ratio(sums["wins"], sums["positives"] * sums["negatives"]),
                gauc=_ratio(sums["gauc"], sums["gauc_rows"]),
                logloss=sums["loss"] / (sums["positives"] + sums["negatives"]),
                calibration=_ratio(sums["predicted"], sums["positives"]),
                rows=int(sums["positives"] + sums["negatives"]),
                positives=int(sums["positives"]),
            )
            for group, sums in sorted(self._groups.items())
        }


def auc(scores: NDArray[Any], labels: NDArray[np.bool_]) -> float | None:
    """The AUC of rows that fit in memory."""
    *_, positives, negatives, wins = _pairs(np.zeros(len(scores), np.int8), scores, labels)
    return _ratio(float(wins[0]), float(positives[0] * negatives[0]))


def _pairs(
    groups: NDArray[Any], scores: NDArray[Any], labels: NDArray[np.bool_]
) -> tuple[NDArray[Any], ...]:
    """For each group: its value, one of its rows, its positives and negatives, and the pairs of
    them in which the positive scores higher. A tie is half a pair.
    """
    order = np.lexsort((scores, groups))
    groups, scores, labels = groups[order], scores[order], labels[order]
    starts_group = np.r_[True, groups[1:] != groups[:-1]]
    ties = np.flatnonzero(starts_group | np.r_[True, scores[1:] != scores[:-1]])
    tied_positives = np.add.reduceat(labels, ties, dtype=np.int64)
    tied_negatives = np.diff(ties, append=len(labels)) - tied_positives
    negatives_before = tied_negatives.cumsum() - tied_negatives

    firsts = np.flatnonzero(starts_group[ties])
    positives = np.add.reduceat(tied_positives, firsts)
    negatives = np.add.reduceat(tied_negatives, firsts)
    twice_won = np.add.reduceat(tied_positives * (2 * negatives_before + tied_negatives), firsts)
    wins = (twice_won - 2 * positives * negatives_before[firsts]) / 2
    return groups[ties[firsts]], order[ties[firsts]], positives, negatives, wins


def _sample(values: NDArray[Any]) -> NDArray[Any]:
    return values[:: len(values) // SAMPLED_PER_READ + 1].copy()


def _ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None

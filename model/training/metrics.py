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
    ndcg: float | None
    mrr: float | None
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
            first, of_requests = request_sums(rows["request"], rows[score], rows["label"])
            for name in groupings:
                sums[name].add(rows[name][first], **of_requests)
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
        distinct, positives, negatives, wins = _pairs(groups, logits, labels)
        beaten = np.array([self._groups[int(group)]["negatives"] for group in distinct])
        self.add(distinct, wins=wins + positives * beaten, positives=positives, negatives=negatives)
        self.add(groups, loss=log_losses(logits, labels), predicted=probabilities(logits))

    def metrics(self) -> dict[int, Metrics]:
        return {
            group: Metrics(
                auc=_ratio(sums["wins"], sums["positives"] * sums["negatives"]),
                gauc=_ratio(sums["gauc"], sums["gauc_rows"]),
                ndcg=_ratio(sums["ndcg"], sums["ranked"]),
                mrr=_ratio(sums["mrr"], sums["ranked"]),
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


def log_losses(logits: NDArray[Any], labels: NDArray[np.bool_]) -> NDArray[np.float64]:
    return np.asarray(np.logaddexp(0, np.where(labels, -logits, logits).astype(np.float64)))


def probabilities(logits: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(np.exp(-np.logaddexp(0, -logits.astype(np.float64))))


def request_sums(
    requests: NDArray[Any], scores: NDArray[Any], labels: NDArray[np.bool_]
) -> tuple[NDArray[Any], dict[str, NDArray[Any]]]:
    """One row of each request, and what the request adds to the sums behind its metrics.

    GAUC is `gauc` over `gauc_rows`. NDCG and MRR are `ndcg` and `mrr` over `ranked`, which counts
    the requests with a positive. Tied rows count as the mean over all their orders.
    """
    ties = _Ties(requests, scores, labels)
    positives, negatives, wins = ties.pairs()
    sizes, pairs = positives + negatives, positives * negatives
    above = ties.above()

    gains = np.r_[0, np.cumsum(1 / np.log2(2 + np.arange(sizes.max())))]
    dcg = ties.sum(ties.positives / ties.sizes * (gains[above + ties.sizes] - gains[above]))
    return ties.rows, {
        "gauc": wins / np.maximum(pairs, 1) * sizes,
        "gauc_rows": sizes * (pairs > 0),
        "ndcg": dcg / gains[np.maximum(positives, 1)],
        "mrr": _reciprocal_ranks(ties, above),
        "ranked": positives > 0,
    }


class _Ties:
    """The runs of equal scores within each group, from a group's lowest score to its highest."""

    def __init__(
        self, groups: NDArray[Any], scores: NDArray[Any], labels: NDArray[np.bool_]
    ) -> None:
        order = np.lexsort((scores, groups))
        groups, scores, labels = groups[order], scores[order], labels[order]
        starts_group = np.r_[True, groups[1:] != groups[:-1]]
        starts = np.flatnonzero(starts_group | np.r_[True, scores[1:] != scores[:-1]])
        self.sizes = np.diff(starts, append=len(labels))
        self.positives = np.add.reduceat(labels, starts, dtype=np.int64)
        self.firsts = np.flatnonzero(starts_group[starts])
        """Each group's first tie."""
        self.rows = order[starts[self.firsts]]
        """One row of each group."""
        self.groups = starts_group[starts].cumsum() - 1

    def sum(self, values: NDArray[Any]) -> NDArray[Any]:
        """Adds up a value of each tie by group."""
        return np.add.reduceat(values, self.firsts)

    def above(self) -> NDArray[Any]:
        """How many rows of its group score higher than each tie."""
        return np.asarray(self.sum(self.sizes).cumsum()[self.groups] - self.sizes.cumsum())

    def pairs(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Each group's positives and negatives, and the pairs of them in which the positive scores
        higher. A tie is half a pair.
        """
        tied = self.sizes - self.positives
        before = tied.cumsum() - tied
        before -= before[self.firsts][self.groups]
        wins = self.sum(self.positives * (2 * before + tied)) / 2
        return self.sum(self.positives), self.sum(tied), wins


def _reciprocal_ranks(ties: _Ties, above: NDArray[Any]) -> NDArray[Any]:
    """The expected reciprocal rank of each group's best positive, or 0 if it has none."""
    best = np.maximum.reduceat(np.where(ties.positives, np.arange(len(above)), -1), ties.firsts)
    best = best[best >= 0]
    places = ties.sizes[best] - ties.positives[best] + 1
    tie = best.repeat(places)
    ahead = np.arange(len(tie)) - (places.cumsum() - places).repeat(places)
    # Of n tied rows with p positives, k negatives lead with chance C(n-k-1, p-1) / C(n, p).
    n, p = ties.sizes[tie], ties.positives[tie]
    logs = np.r_[0, np.log(np.arange(1, ties.sizes.max() + 1)).cumsum()]
    chances = p * np.exp(logs[n - ahead - 1] - logs[n - ahead - p] + logs[n - p] - logs[n])
    return np.bincount(ties.groups[tie], chances / (above[tie] + ahead + 1), len(ties.firsts))


def _pairs(
    groups: NDArray[Any], scores: NDArray[Any], labels: NDArray[np.bool_]
) -> tuple[NDArray[Any], ...]:
    """For each group: its value, and then what `_Ties.pairs` gives."""
    ties = _Ties(groups, scores, labels)
    return groups[ties.rows], *ties.pairs()


def _sample(values: NDArray[Any]) -> NDArray[Any]:
    return values[:: len(values) // SAMPLED_PER_READ + 1].copy()


def _ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None

"""Reads and gathers the batches of a plan ahead of their use, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, ParamSpec, TypeVar

from ctxunits.model.loader.plan import Cuts, EpochPlan, Place, Window
from ctxunits.pipelines.shards.gather import Gatherer
from ctxunits.pipelines.shards.reader import Fetched
from ctxunits.pipelines.shards.runs import Array
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.batch import Batch

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")
_Downloads = list[list[Future[Fetched]]]
"""For each block of a window, those of its parts."""

_BATCHES_AHEAD = 2
"""For each thread."""
_STEPS_AHEAD = 32
"""How long before its first batch a window may be decoded."""
_DOWNLOADS = 8
_BATCHES_UNCHECKED = 32
"""How long a window in memory may outlive its files, which `forget` removes."""


class _OpenWindow(NamedTuple):
    gatherer: Gatherer
    cuts: Cuts


class _Step(NamedTuple):
    place: Place
    window: Future[_OpenWindow]
    opens_window: bool


def stream_batches(
    snapshot: Snapshot,
    plan: EpochPlan,
    positions: Iterable[int],
    finish: Callable[[Batch[Array]], Result],
    threads: int,
) -> Iterator[Result]:
    """The batches at those positions, each passed through `finish`. Those past the end are empty.

    With no threads, all but the downloads happens as each batch is asked for.
    """
    downloads = ThreadPoolExecutor(_DOWNLOADS, "ctxunits-download")
    workers = ThreadPoolExecutor(threads, "ctxunits-gather") if threads else _Inline()
    windows = _Windows(snapshot, plan, downloads, workers)

    def gather(window: Future[_OpenWindow], place: Place) -> Result:
        gatherer, cuts = window.result()
        if place.batch % _BATCHES_UNCHECKED == 0:
            for name in {b.parts[-1].manifest.name for b in plan.windows[place.window].blocks}:
                snapshot.store.require_set(name)
        return finish(gatherer.batch(cuts.batch(place.batch), plan.order.together > 1))

    pending: deque[Future[Result]] = deque()
    try:
        for step in windows.along(positions, ahead=threads):
            if step:
                pending.append(workers.submit(gather, step.window, step.place))
            else:
                pending.append(workers.submit(finish, empty_batch(snapshot)))
            if len(pending) > _BATCHES_AHEAD * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        downloads.shutdown(wait=False, cancel_futures=True)
        workers.shutdown(cancel_futures=True)


def empty_batch(snapshot: Snapshot) -> Batch[Array]:
    return Gatherer([], snapshot.schema, snapshot.rules).batch()


class _Windows:
    """Holds each lane's window decoded, and its next one as stored bytes."""

    def __init__(
        self, snapshot: Snapshot, plan: EpochPlan, downloads: Executor, workers: Executor
    ) -> None:
        self._snapshot, self._plan = snapshot, plan
        self._downloads, self._workers = downloads, workers
        self._lanes: dict[int, Place] = {}
        self._open: dict[int, Future[_OpenWindow]] = {}
        self._fetched: dict[int, _Downloads] = {}

    def along(self, positions: Iterable[int], ahead: int) -> Iterator[_Step | None]:
        """Yields each position's step, or None past the end, with `ahead` windows under way.

        Otherwise every thread but one would take a batch of the same window, and wait for it.
        """
        steps: deque[_Step | None] = deque()
        opening = 0
        for position in positions:
            step = self._enter(self._plan.locate(position)) if position < len(self._plan) else None
            steps.append(step)
            opening += bool(step and step.opens_window)
            while steps and (opening >= ahead or len(steps) > _STEPS_AHEAD):
                step = steps.popleft()
                opening -= bool(step and step.opens_window)
                yield step
        while steps:
            yield steps.popleft()

    def _enter(self, place: Place) -> _Step:
        before, is_new = self._lanes.get(place.lane), place.window not in self._open
        self._lanes[place.lane] = place
        if before is None or before.window != place.window:
            current = {lane.window for lane in self._lanes.values()}
            self._open = {key: value for key, value in self._open.items() if key in current}
            if is_new:
                self._open[place.window] = self._workers.submit(
                    self._decode, self._plan.windows[place.window], self._fetch(place.window)
                )
            following = {lane.next_window for lane in self._lanes.values()} - current
            self._fetched = {key: self._fetch(key) for key in following if key is not None}
        return _Step(place, self._open[place.window], is_new)

    def _fetch(self, window: int) -> _Downloads:
        return self._fetched.get(window) or [
            [self._downloads.submit(self._snapshot.fetch, part) for part in block.parts]
            for block in self._plan.windows[window].blocks
        ]

    def _decode(self, window: Window, downloads: _Downloads) -> _OpenWindow:
        snapshot, blocks = self._snapshot, window.blocks
        fetched = [[download.result() for download in of_block] for of_block in downloads]
        rules = replace(snapshot.rules, max_units=self._plan.order.max_units)
        gatherer = Gatherer([*map(snapshot.joined, blocks, fetched)], snapshot.schema, rules)
        examples, offsets = self._plan.cut(window, map(snapshot.index, blocks, fetched))
        return _OpenWindow(gatherer, Cuts(gatherer.indexed[examples], offsets))


class _Inline(Executor):
    def submit(
        self, work: Callable[Arguments, Result], /, *args: Arguments.args, **named: Arguments.kwargs
    ) -> Future[Result]:
        done: Future[Result] = Future()
        done.set_result(work(*args, **named))
        return done

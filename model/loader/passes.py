"""Where each pass over a loader begins, agreed between the loader and its DataLoader workers."""

from typing import NamedTuple

import torch

MOST_WORKERS = 1024


class Start(NamedTuple):
    epoch: int
    position: int
    data: int
    """A hash of the data versions that the position is counted in."""


class Passes:
    """The first pass after `aim` begins there, and each later one at the top of the next epoch.

    Workers iterate copies of the loader, and persistent ones keep theirs, so this is in shared
    memory. It needs no lock: a pass sets every counter, and each worker its own share.
    """

    def __init__(self, start: Start) -> None:
        counters = torch.zeros(3, MOST_WORKERS, dtype=torch.int64).share_memory_()
        # The passes begun, the team that began the last one, and that team's first pass.
        self._begun, self._teams, self._firsts = counters
        self._aim = torch.tensor([0, *start]).share_memory_()

    def aim(self, start: Start) -> None:
        self._aim[:] = torch.tensor([self.count, *start])

    def begin(self, worker: int, workers: int, team: int) -> Start:
        """Counts a pass and returns its start. `team` is common to workers started together.

        A DataLoader that is left early ends any worker that is slow to start, whose counter then
        misses that pass. So a new team takes its number from the first member to arrive.
        """
        share, number = slice(worker, None, workers), int(self._begun[worker])
        if self._teams[worker] != team:
            # Read in the opposite order to the writes, so a member's count never comes without it.
            count, arrived = self.count, self._teams == team
            number = int(self._firsts[arrived][0]) if arrived.any() else count
            self._firsts[share] = number
            self._teams[share] = team
        self._begun[share] = number + 1
        return self._start_of(number)

    @property
    def count(self) -> int:
        return int(self._begun.max())

    @property
    def under_way(self) -> bool:
        """Whether a pass has begun since `aim`."""
        return self.count > int(self._aim[0])

    @property
    def current(self) -> Start:
        """The start of the pass that began last, or that is aimed at."""
        return self._start_of(self.count - 1)

    def _start_of(self, number: int) -> Start:
        aimed, epoch, position, data = self._aim.tolist()
        later = max(number - aimed, 0)
        return Start(epoch + later, 0 if later else position, data)

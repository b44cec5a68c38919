"""Observes the logs, reading only the files that are new or have changed."""

from dataclasses import dataclass, field
from datetime import date

from ctxunits.jobs.engines import Dataset
from ctxunits.jobs.steps.workspace import Workspace
from ctxunits.pipelines.lake.contents import Contents
from ctxunits.pipelines.planning.file_facts import read_inventory
from ctxunits.pipelines.planning.observe import observe
from ctxunits.pipelines.planning.planner import BuildRequest, days_to_read
from ctxunits.pipelines.planning.scan import Scan
from ctxunits.pipelines.planning.source_index import SourceIndex
from ctxunits.pipelines.planning.states import States
from ctxunits.pipelines.quality.validator import shared_validator
from ctxunits.pipelines.sources import verify_columns


@dataclass
class Logs:
    """The logs as one job sees them, with the rows that it has read so far."""

    work: Workspace
    index: SourceIndex
    rows: Dataset | None = None
    _read: set[int] = field(default_factory=set)

    @classmethod
    def open(cls, work: Workspace, as_of: int) -> "Logs":
        return cls(work, SourceIndex(work.config, work.contents, read_inventory(work.lake), as_of))

    def observe(
        self, contents: Contents, request: BuildRequest, *, quickly: bool = False
    ) -> States:
        """Returns the state of each day, once the files that bear on a request have been read.

        `quickly` takes a new file that is named for a day at its word, and writes nothing.
        """
        index, seen = self.index, set[int]()
        named = {
            day for name, day in index.named if day and not index.config.sources[name].is_table
        }
        # What one file holds can show a new day, for which another must be read after all.
        while True:
            states = observe(index, contents, request.days or ())
            unread = index.unread(days_to_read(states, named, request, index.config))
            if not (unread := [scan for scan in unread if scan.number not in seen]):
                return states
            seen.update(scan.number for scan in unread)
            if quickly:
                index.learn(facts for scan in unread for facts in index.guess(scan))
            else:
                self.scan(unread)

    def rows_near(self, days: list[date]) -> Dataset | None:
        """Returns the rows that these days depend on, among others."""
        near = (self.index.scans[facts.key] for facts in self.index.logs_near(days))
        self.scan([scan for scan in near if scan.number not in self._read])
        return self.rows

    def scan(self, scans: list[Scan]) -> None:
        """Reads these files, and adds their rows to those that it has."""
        if not scans:
            return
        if self.rows is None:
            shared_validator()  # It starts to load now, while the logs are read.
            verify_columns(self.work.config)
        self.rows, facts = self.work.engine.scan(scans, self.rows)
        self._read.update(scan.number for scan in scans)
        self.index.learn(facts)

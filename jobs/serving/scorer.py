"""Scores raw requests, as evaluation would score them once they are logged."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ctxunits.jobs.serving.encoder import Encoder
from ctxunits.jobs.serving.lake import LakeView
from ctxunits.jobs.serving.models import Where, load_model
from ctxunits.jobs.serving.parsing import LogRows
from ctxunits.jobs.serving.requests import Request
from ctxunits.jobs.serving.timeline import Timeline
from ctxunits.schemas.errors import ConfigError


class Scores(NamedTuple):
    """Probabilities for C candidates, in the caller's order, with P positions."""

    item_ids: list[str]
    click: NDArray[np.float32]
    """[C, 1 + P]: column p is for position p, and column 0 for a position that is not known."""
    exposure: NDArray[np.float32]

    def click_at(self, positions: ArrayLike) -> NDArray[np.float32]:
        """At one position, or at one for each candidate. Those past P share the last column."""
        columns = np.clip(positions, 0, self.click.shape[1] - 1)
        return np.asarray(self.click[np.arange(len(self.click)), columns])


class Scorer:
    """Several threads may call one at once.

    Args:
        model: A bundle that `export` wrote, or a run's folder, which is then scored uncompiled.
        lake: Where timelines, item and user tables and item statistics come from.
        device: For a run's folder. A bundle runs on the device that it was exported for.
    """

    def __init__(self, model: Where, lake: Where | None = None, *, device: str = "cpu") -> None:
        self.model = load_model(model, device)
        self._address = lake
        if lake is None and self.model.config.features.derived.item_statistics:
            raise ConfigError(f"{model}: it reads item statistics, so it needs the lake")
        self.refresh()

    @property
    def lake(self) -> LakeView:
        if self.encoder.lake is None:
            raise ConfigError("this scorer was made without a lake")
        return self.encoder.lake

    def refresh(self) -> None:
        """Takes up what was built since. Calls in progress finish on the earlier version."""
        model = self.model
        lake = None if self._address is None else LakeView(self._address, model.config)
        self.encoder = Encoder(model.config, model.schema, model.rules, lake)

    def score(
        self, request: Request | Mapping[str, Any], timeline: Timeline | None = None
    ) -> Scores:
        """The user's `timeline` is by default the lake's. Raises `InputError` for a bad request."""
        encoded = self.encoder.encode(request, timeline)
        click, exposure = self.model.probabilities(encoded.batch)
        item_ids = encoded.candidates.rows["item_id"].to_list()
        return Scores(item_ids, click[encoded.places], exposure[encoded.places])

    def extend(self, timeline: Timeline, history: Mapping[str, LogRows]) -> Timeline:
        """A new timeline with these rows too. Extending it as rows arrive spares each request."""
        return self.encoder.extend(timeline, history)

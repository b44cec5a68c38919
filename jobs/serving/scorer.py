"""Scores raw requests, as evaluation would score them once they are logged."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ctxunits.jobs.serving.models import Predictor, Where, load_model
from ctxunits.jobs.serving.requests import Request
from ctxunits.pipelines.online.encoder import Encoded, Encoder
from ctxunits.pipelines.online.lake_view import LakeView
from ctxunits.pipelines.online.raw_rows import LogRows
from ctxunits.pipelines.online.user_timeline import Timeline
from ctxunits.schemas.errors import ConfigError


class Scores(NamedTuple):
    """Probabilities for C candidates, in the caller's order, with P positions."""

    item_ids: list[str]
    click: NDArray[np.float32]
    """[C, 1 + P]: column p is for position p, and column 0 for a position that is not known."""
    exposure: NDArray[np.float32]
    actions: dict[str, NDArray[np.float32]]
    """The like of `click` for each predicted action, by name. `click` is the first."""

    def click_at(self, positions: ArrayLike) -> NDArray[np.float32]:
        """Returns `click` at one position, or at one each. Those past P share the last column."""
        columns = np.clip(positions, 0, self.click.shape[1] - 1)
        return np.asarray(self.click[np.arange(len(self.click)), columns])


def scores_of(model: Predictor, encoded: Encoded) -> Scores:
    found = model.probabilities(encoded.batch).take(encoded.places)
    item_ids = encoded.candidates.rows["item_id"].to_list()
    return Scores(item_ids, found.click, found.exposure, found.actions)


class Scorer:
    """Gives the probabilities of a request's candidates. Several threads may call one at once.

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
        """Scores a request, or raises `InputError`. The `timeline` is by default the lake's.

        It warns of a missing feature if a key that no mapping reads is spelt much like it.
        """
        encoded = self.encoder.encode(request, timeline)
        for feature in encoded.remarks.misspelt():
            cause = "a key that is spelt much like it is not read"
            warnings.warn(f"request: it lacks the feature {feature}, and {cause}", stacklevel=2)
        return scores_of(self.model, encoded)

    def extend(self, timeline: Timeline, history: Mapping[str, LogRows]) -> Timeline:
        """Returns a new timeline with these rows too, which may come in any order, and twice."""
        return self.encoder.extend(timeline, history)

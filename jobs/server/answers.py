"""What a worker replies to `/score` and `/events`."""

import logging
import traceback
from codecs import BOM_UTF8
from collections import deque
from pathlib import Path
from typing import Any

import orjson
import polars as pl
from pydantic_core import from_json

from ctxunits.jobs.server.messages import Answer, Call, refusal
from ctxunits.jobs.serving.models import Model
from ctxunits.jobs.serving.scorer import scores_of
from ctxunits.model.checksums import file_checksum
from ctxunits.model.training.checkpoints import Checkpoint
from ctxunits.pipelines.history_store.key_values import open_store
from ctxunits.pipelines.history_store.live import LiveHistory
from ctxunits.pipelines.online.encoder import Encoder
from ctxunits.pipelines.online.lake_view import LakeView
from ctxunits.pipelines.online.warming import warm_up
from ctxunits.pipelines.planning.fingerprints import fingerprint
from ctxunits.schemas.config.base import SECOND
from ctxunits.schemas.errors import CtxunitsError, DamagedFile, InputError, StoreError

FOLDED_AT_ONCE = 4
"""How many users' events are folded before the reply. The others' wait for an idle moment."""
_MOST_UNFOLDED = 10_000
_LONGEST_ERROR = 1_000

_log = logging.getLogger(__name__)


class _NotJsonError(Exception):
    pass


def version_of(model: Path) -> str:
    """Returns a name for a bundle's or a run's weights, which is the same on every host."""
    if not model.is_dir():
        return fingerprint(file_checksum(model))
    best = Checkpoint.best(model)
    return fingerprint(best.path.name, best.checksums)


class Answers:
    """A warm model with its histories. Only `refresh` may be called from another thread."""

    def __init__(self, model: Model, version: str, lake: str, store: str) -> None:
        self._model, self._version, self._address, self._store = model, version, lake, store
        self.unfolded: deque[str] = deque(maxlen=_MOST_UNFOLDED)
        self.refresh()
        scores_of(model, warm_up(self.history.encoder, self.history.lake.until))

    def refresh(self) -> None:
        """Takes up the lake's present version. A call in progress finishes on the earlier one."""
        model, lake = self._model, LakeView(self._address, self._model.config)
        encoder = Encoder(model.config, model.schema, model.rules, lake)
        # Opened anew, since a lake that was removed and built again took its store along.
        self.history = LiveHistory(encoder, open_store(self._store))

    def to(self, call: Call) -> Answer:
        try:
            return (self._score if call.kind == "score" else self._events)(_parse(call.body))
        except _NotJsonError as error:
            return refusal(400, f"body: not JSON: {error}")
        except (StoreError, DamagedFile) as error:
            _log.error("%s", error)
            failed = refusal(503, "the history store or the lake cannot be read; try again")
            return failed._replace(counts=(("store_errors", "", 1),))
        except InputError as error:
            message = str(error).removeprefix(f"{self._model.config.file}: ")
            return refusal(422, message[:_LONGEST_ERROR])
        except (Exception, pl.exceptions.PanicException) as error:
            log_failure(error)
            return refusal(500, "the server failed; its log says where")

    def fold_one(self) -> None:
        """Folds the events of one more user. If that fails, their next request does it."""
        try:
            self.history.fold(self.unfolded.pop())
        except CtxunitsError:
            self.unfolded.clear()
        except (Exception, pl.exceptions.PanicException) as error:
            log_failure(error)

    def _score(self, request: Any) -> Answer:
        history = self.history
        encoded = history.encode(request)
        scores, remarks = scores_of(self._model, encoded), encoded.remarks
        distance = (encoded.candidates.time - history.lake.until) / SECOND
        reply = {
            "item_ids": scores.item_ids,
            "click": scores.click,
            "exposure": scores.exposure,
            "actions": scores.actions if len(scores.actions) > 1 else {},
            "model_version": self._version,
            "untrained_actions": self._model.untrained,
            **remarks._asdict(),
            "lake_distance_seconds": distance,
        }
        counts = (
            ("candidates", "", len(scores.item_ids)),
            ("unknown_keys", "score", len(remarks.unknown_keys)),
            ("unknown_domains", "", remarks.unknown_domain is not None),
            *(("missing_features", name, 1) for name in remarks.missing_features),
            ("lake_distance", "", distance),
            ("lake_until", "", history.lake.until / SECOND),
        )
        return Answer(200, orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY), counts)

    def _events(self, events: Any) -> Answer:
        accepted, set_aside, unknown_keys, unfolded = self.history.add(events)
        self.unfolded += unfolded
        for _ in unfolded[:FOLDED_AT_ONCE]:
            if self.unfolded:
                self.fold_one()
        reply = {"accepted": accepted, "set_aside": set_aside, "unknown_keys": unknown_keys}
        counts = (
            ("event_rows", "accepted", accepted),
            *(("event_rows", reason, rows) for reason, rows in set_aside.items()),
            ("unknown_keys", "events", len(unknown_keys)),
        )
        return Answer(200, orjson.dumps(reply), counts)


def log_failure(error: BaseException) -> None:
    """Logs where a fault of ours was raised, but not its message, which may quote a request."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    _log.error("a request failed with %s\n%s", type(error).__name__, frames.rstrip())


def _parse(body: bytes | bytearray) -> Any:
    try:
        return from_json(body.removeprefix(BOM_UTF8))
    except ValueError as error:
        raise _NotJsonError(error) from None

"""What the server counts, for Prometheus. No label holds text of a caller's."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info

from ctxunits.jobs.server.messages import Answer, Ready
from ctxunits.schemas.config.base import SECOND

_SECONDS = (0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_HOURS = (1, 6, 12, 24, 36, 48, 72, 168, 720)
_COUNTED = {
    "candidates": ("Candidates scored.", ()),
    "unknown_keys": ("Keys that no mapping reads.", ("endpoint",)),
    "unknown_domains": ("Requests of a domain that the model was not trained on.", ()),
    "missing_features": ("Requests that lack a value of a feature.", ("feature",)),
    "event_rows": ("Rows of events: accepted, or set aside for a reason.", ("result",)),
    "store_errors": ("Calls that failed on the history store or the lake.", ()),
}


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()

        def counter(name: str, text: str, labels: tuple[str, ...] = ()) -> Counter:
            return Counter(f"ctxunits_{name}", text, labels, registry=own)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"ctxunits_{name}", text, registry=own)

        self._counted = {name: counter(name, *about) for name, about in _COUNTED.items()}
        self._requests = counter("requests", "Replies.", ("endpoint", "status"))
        self._seconds = Histogram(
            "ctxunits_request_seconds",
            "The time to a successful reply, with the wait for a worker.",
            ["endpoint"],
            buckets=_SECONDS,
            registry=own,
        )
        self._distance = Histogram(
            "ctxunits_lake_distance_seconds",
            "How long after the lake's end each scored request is stamped.",
            buckets=(0, *(3600 * hours for hours in _HOURS)),
            registry=own,
        )
        self._model = Info("ctxunits_model", "The model that is served.", registry=own)
        self._until = gauge("lake_until_timestamp_seconds", "The lake's end, as last seen.")
        self.workers = gauge("workers", "Workers that are serving.")
        self.waiting = gauge("queued_requests", "Requests that wait for a worker.")
        self.restarts = counter("worker_restarts", "Workers that ended unasked.")
        self.changes = counter("reloads", "New models and lakes, by result.", ("of", "result"))

    def took_up(self, ready: Ready) -> None:
        self._model.info({"version": ready.version})
        self._until.set(ready.lake_until / SECOND)

    def count(self, endpoint: str, answer: Answer, seconds: float) -> None:
        self._requests.labels(endpoint, answer.status).inc()
        if answer.status == 200:
            self._seconds.labels(endpoint).observe(seconds)
        for name, label, number in answer.counts:
            if name == "lake_distance":
                self._distance.observe(number)
            elif name == "lake_until":
                self._until.set(number)
            else:
                (self._counted[name].labels(label) if label else self._counted[name]).inc(number)

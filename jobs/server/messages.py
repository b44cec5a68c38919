"""What the front and its workers tell each other, as pickles over a pipe of their own."""

import json
import pickle
from typing import Literal, NamedTuple

from ctxunits.schemas.config import Config

LENGTH_BYTES = 8


class Start(NamedTuple):
    """Makes a process a worker, which replies with `Ready` or `Failure`."""

    model: str
    device: str
    lake: str
    store: str
    loads_store: bool


class Load(NamedTuple):
    """Has a process load the store and end. It replies with None or `Failure`."""

    config: Config
    store: str


class Call(NamedTuple):
    """Is answered with an `Answer`, but for `refresh`, which takes up the lake's new version."""

    kind: Literal["score", "events", "refresh"]
    body: bytes | bytearray = b""


class Ready(NamedTuple):
    version: str
    config: Config
    lake_until: int


class Failure(NamedTuple):
    message: str
    exit_code: int = 1
    may_pass: bool = False
    """Whether a disk or a store failed to answer, so that another try may work."""


class Answer(NamedTuple):
    status: int
    body: bytes
    counts: tuple[tuple[str, str, float], ...] = ()
    """What the metrics should take: each one's name, its label if it has one, and a number."""


def refusal(status: int, message: str) -> Answer:
    return Answer(status, json.dumps({"error": message}).encode())


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(LENGTH_BYTES) + data

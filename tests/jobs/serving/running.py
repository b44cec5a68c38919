"""A real `ctxunits serve` on loopback, and a replay of logs through it."""

import http.client
import json
import os
import random
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from pydantic_core import to_json

from tests.jobs.serving.evaluated import gap
from tests.jobs.shop import command


class Server:
    def __init__(self, process, port, log, token):
        self.process, self.port, self._log = process, port, log
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def ask(self, path, body=None, headers=None):
        """The status and the body of the reply to a GET, or to a POST of this body."""
        body = to_json(body) if isinstance(body, dict | list) else body
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)) as client:
            sent = self.headers if headers is None else headers
            client.request("GET" if body is None else "POST", path, body, sent)
            reply = client.getresponse()
            is_json = reply.headers["Content-Type"] == "application/json"
            return reply.status, json.load(reply) if is_json else reply.read().decode()

    def post(self, path, body):
        status, reply = self.ask(path, body)
        assert status == 200, (reply, self.log)
        return reply

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = (one for family in families for one in family.samples)
        wanted = f"ctxunits_{name}", labels
        return sum(one.value for one in samples if (one.name, one.labels) == wanted)

    def wait_until(self, is_done):
        deadline = time.monotonic() + 300
        while not (found := is_done()):
            assert time.monotonic() < deadline, self.log
            time.sleep(0.2)
        return found

    def score_until(self, is_done, request):
        """Scores the request again and again, and none may fail. Returns the last reply."""
        return self.wait_until(lambda: is_done(reply := self.post("/score", request)) and reply)

    def workers(self):
        import psutil

        return psutil.Process(self.process.pid).children()

    @property
    def log(self):
        return os.pread(self._log.fileno(), 2**20, 0).decode()


@contextmanager
def serving(*arguments, token=None):
    """Runs `ctxunits serve` with these arguments on a free port. It must then end in order."""
    own = {name: value for name, value in os.environ.items() if not name.startswith("CTXUNITS_")}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command("serve", *arguments, "--port", 0, "--poll", 0.2),
            env=own | ({"CTXUNITS_TOKEN": f"{token}\n"} if token else {}),
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):
        try:
            port = process.stdout.readline().rpartition(":")[2]
            server = Server(process, int(port or 0), log, token)
            assert server.port, server.log
            yield server
        finally:
            process.terminate()
        assert process.wait() == 0, server.log


def replay(server, events, requests, expected):
    """Yields each request's largest difference from evaluation.

    `events` are a time, a source and a row each, and `requests` a time, an id and a request. Each
    event is sent up to five seconds early, among the others of its stretch, and every third twice.
    """
    chance = random.Random(0)
    due = [(when - chance.uniform(0, 5_000), *event) for when, *event in events + events[::3]]
    due.sort(key=lambda event: -event[0])
    for when, request_id, request in sorted(requests, key=lambda one: one[0]):
        sent = []
        while due and due[-1][0] < when:
            sent.append(due.pop()[1:])
        chance.shuffle(sent)
        for part in filter(None, (sent[::2], sent[1::2])):
            sources = {source for source, _ in part}
            server.post("/events", {s: [row for own, row in part if own == s] for s in sources})
        yield gap(scores_in(server.post("/score", request)), expected, request_id)


def scores_in(reply):
    arrays = {name: np.array(reply[name]) for name in ("click", "exposure")}
    return SimpleNamespace(item_ids=reply["item_ids"], **arrays)

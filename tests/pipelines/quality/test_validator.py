import pytest

from ctxunits.pipelines.quality.validator import Validator, shared_validator
from ctxunits.schemas.errors import CtxunitsError

NO_NETWORK = """
import pathlib, sys

log = pathlib.Path(__file__).with_name("network.log")
log.write_text("watching")

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        log.write_text(f"{event} {arguments}")
        raise OSError("no network")

sys.addaudithook(refuse)
"""


def test_it_uses_no_network_and_loads_statistics_when_asked(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(NO_NETWORK)
    monkeypatch.syspath_prepend(tmp_path)
    even = {"values": ["a", "b"], "weights": [0.5, 0.5]}
    divergence = {
        "type": "expect_column_kl_divergence_to_be_less_than",
        "kwargs": {"column": "x", "partition_object": even, "threshold": 0.1},
        "meta": {},
    }
    validator = Validator()
    passed = [
        validator.validate("x", {"x": list(x)}, [divergence])["success"] for x in ("ab", "aaab")
    ]
    validator.close()
    assert passed == [True, False]
    assert (tmp_path / "network.log").read_text() == "watching"


def test_a_child_that_died_is_an_error_and_is_replaced():
    first = shared_validator()
    first.close()
    with pytest.raises(CtxunitsError, match="Great Expectations could not run"):
        first.validate("x", {"x": [1]}, [])
    assert shared_validator().validate("x", {"x": [1]}, [])["success"]

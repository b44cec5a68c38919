"""An S3 server on loopback that counts the requests it gets, and their bytes."""

import logging
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import s3fs
from moto.moto_server.werkzeug_app import MotoRequestHandler
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

BUCKET = "benchmark"


@contextmanager
def counting_s3() -> Iterator[Counter[str]]:
    """Points this process and its children at the server, and gives its running counts."""
    moto, turn, counts = (
        DomainDispatcherApplication(create_backend_app),
        threading.Lock(),
        Counter[str](),
    )

    def serve(environ: Any, start_response: Any) -> list[bytes]:
        with turn:
            body = list(moto(environ, start_response))
            counts["requests"] += 1
            counts["read"] += sum(map(len, body))
            counts["written"] += int(environ.get("CONTENT_LENGTH") or 0)
        return body

    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    server = make_server("127.0.0.1", 0, serve, True, request_handler=MotoRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "dummy"),
        **dict.fromkeys(["AWS_REGION", "AWS_DEFAULT_REGION"], "us-east-1"),
        **dict.fromkeys(["AWS_ALLOW_HTTP", "AWS_EC2_METADATA_DISABLED"], "true"),
        **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull),
    }
    try:
        with mock.patch.dict(os.environ, settings):
            s3fs.S3FileSystem().mkdir(BUCKET)
            yield counts
    finally:
        server.shutdown()

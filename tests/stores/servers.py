"""Test servers for S3, GCS and Azure on loopback, each behind a front that counts and can fail."""

import base64
import json
import logging
import os
import re
import subprocess
import threading
from collections import Counter
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import quote, unquote

AZURITE = Path(__file__).parents[2] / "build/azurite/node_modules/.bin/azurite-blob"
ACCOUNT, ACCOUNT_KEY = "dummy", base64.b64encode(b"a dummy key for tests").decode()


class Front(ThreadingHTTPServer):
    """Passes requests on one at a time: a store's are atomic, and a test server's may not be.

    `fault`, if set, is called with each request. It returns None, a status and a body to answer
    with, or "hang up" (before the server hears), "lose" (its answer) or "half" (of its answer).
    """

    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.behind, self.turn = port, threading.Lock()
        self.url, self.fault = f"http://127.0.0.1:{self.server_port}", None
        self.counts, self.fetched = Counter(), Counter()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def ask(self, method, path, body=None, headers=()):
        connection = HTTPConnection("127.0.0.1", self.behind)
        connection.request(method, path, body, dict(headers))
        answer = connection.getresponse()
        data = answer.read()
        connection.close()
        return answer.status, answer.getheaders(), data

    def handle_error(self, *_):
        """A client may hang up."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self):
        front = self.server
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        del self.headers["Expect"]
        with front.turn:
            fault = front.fault and front.fault(self)
            if isinstance(fault, tuple):
                status, headers, data = fault[0], [], fault[1].encode()
            elif fault != "hang up":
                status, headers, data = front.ask(self.command, self.path, self.body, self.headers)
                front.counts.update(requests=1, read=len(data), written=len(self.body))
                front.fetched[unquote(self.path)] += len(data)
        self.close_connection = isinstance(fault, str)
        if fault in ("hang up", "lose"):
            return
        self.send_response_only(status)
        stated = {name.lower(): value for name, value in headers}
        for name, value in headers:
            if name.lower() not in ("connection", "content-length", "transfer-encoding"):
                self.send_header(name, value)
        is_head = self.command == "HEAD"
        self.send_header(
            "Content-Length", stated.get("content-length", 0) if is_head else len(data)
        )
        self.end_headers()
        self.wfile.write(b"" if is_head else data[: len(data) // 2] if fault == "half" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class _GcsFront(Front):
    """Adds the condition that an object does not exist yet, which the emulator ignores."""

    def ask(self, method, path, body=None, headers=()):
        if upload := re.match(r"/upload(/storage/v1/b/[^/]+/o)\?.*ifGenerationMatch=0\b", path):
            name = json.loads(re.search(rb"\{.*\}", body)[0])["name"]
            if super().ask("GET", f"{upload[1]}/{quote(name, safe='')}")[0] == 200:
                return 412, [], b'{"error": {"code": 412, "message": "conditionNotMet"}}'
        return super().ask(method, path, body, headers)


@contextmanager
def s3_server():
    """Like the others, it points this process and its children at itself, and yields its front."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with Front(server.get_host_and_port()[1]) as front:
        settings = {
            "AWS_ENDPOINT_URL": front.url,
            **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "dummy"),
            **dict.fromkeys(["AWS_REGION", "AWS_DEFAULT_REGION"], "us-east-1"),
            **dict.fromkeys(["AWS_ALLOW_HTTP", "AWS_EC2_METADATA_DISABLED"], "true"),
            **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull),
        }
        with _environment(settings):
            yield front
    server.stop()


@contextmanager
def gcs_server():
    import fsspec
    from gcp_storage_emulator.server import create_server

    with (
        create_server("127.0.0.1", 0, in_memory=True) as server,
        _GcsFront(server._api._httpd.server_port) as front,
    ):
        # The last is for delta-rs and Polars, which know no emulator.
        account = dict.fromkeys(["client_email", "private_key", "private_key_id"], "dummy")
        account |= {"gcs_base_url": front.url, "disable_oauth": True}
        settings = {
            "STORAGE_EMULATOR_HOST": front.url,
            "FSSPEC_GS_TOKEN": "anon",
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP"], front.url[len("http://") :]),
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # It asks a gRPC service about buckets.
            "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account),
        }
        with _environment(settings), mock.patch.dict(fsspec.config.conf, gs={"token": "anon"}):
            yield front


@contextmanager
def azure_server():
    command = [AZURITE, "--blobHost", "127.0.0.1", "--blobPort", "0", "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    accounts = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}
    with subprocess.Popen(command, env=accounts, stdout=subprocess.PIPE, text=True) as server:
        try:
            ports = (re.search(r"listens on http://.*:(\d+)", line) for line in server.stdout)
            with Front(int(next(filter(None, ports))[1])) as front:
                endpoint = f"{front.url}/{ACCOUNT}"
                settings = {
                    "AZURE_STORAGE_CONNECTION_STRING": "DefaultEndpointsProtocol=http;"
                    f"AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY};BlobEndpoint={endpoint}",
                    # The rest is for delta-rs and Polars, which read no connection string.
                    "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
                    "AZURE_STORAGE_ACCOUNT_KEY": ACCOUNT_KEY,
                    "AZURE_STORAGE_ENDPOINT": endpoint,
                    "AZURE_ALLOW_HTTP": "true",
                    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
                    "AZURE_POD_IDENTITY_AUTHORITY_HOST": front.url,
                    "AZURE_MSI_ENDPOINT": front.url,
                }
                with _environment(settings):
                    yield front
        finally:
            server.kill()


@contextmanager
def _environment(settings):
    """Unlike `patch.dict`, it leaves alone what another server has set meanwhile."""
    before = {name: os.environ[name] for name in settings.keys() & os.environ.keys()}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)

"""Faults of the artifact store: a passing one is waited out, and a lasting one fails the run."""

import errno
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import fsspec.config
import pytest
import s3fs
from botocore.exceptions import NoCredentialsError

from stabgap.errors import StoreError
from stabgap.training.checkpoint import DamagedError, TensorFiles, passes, patiently
from support.tiny_runs import attempt, tiny


def system(code):
    return OSError(code, errno.errorcode[code])


@pytest.mark.parametrize(
    "name", ["ENOSPC", "EDQUOT", "ECONNRESET", "ECONNREFUSED", "ETIMEDOUT", "ESTALE"]
)
def test_a_full_disk_or_a_lost_connection_passes(name):
    assert passes(system(getattr(errno, name)))


@pytest.mark.parametrize(
    "error",
    [*map(system, (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EIO)), TypeError("a bug")],
    ids=repr,
)
def test_a_lasting_fault_fails_with_its_cause(error):
    def action():
        raise error

    with pytest.raises(StoreError, match=f"{type(error).__name__}: .*{error.args[-1]}") as failure:
        next(patiently(action))
    assert failure.value.__cause__ is error


def test_a_run_whose_store_is_a_file_fails_and_does_not_wait(tmp_path):
    (tmp_path / "store").touch()
    spec, store = tiny(settings={"scenario.stop_after_task": 1}), str(tmp_path / "store" / "runs")
    with pytest.raises(StoreError, match="Not a directory"):
        attempt(spec, artifacts=store, patient=True)
    with pytest.raises(NotADirectoryError):
        attempt(spec, artifacts=store)


class Refuses(BaseHTTPRequestHandler):
    """Answers as S3 does, with the status and code that the bucket's name asks for."""

    protocol_version = "HTTP/1.1"  # only then is `Expect: 100-continue` answered

    def do_GET(self):
        self.close_connection = True
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, _, code = urlsplit(self.path).path.split("/")[1].partition("-")
        if status == "drop":
            return
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        if code == "NoSuchKey" and "list-type" in self.path:
            status, body = 200, b"<ListBucketResult><KeyCount>0</KeyCount></ListBucketResult>"
        self.send_response(int(status))
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_PUT = do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def port():
    with ThreadingHTTPServer(("127.0.0.1", 0), Refuses) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture
def bucket(port, monkeypatch):
    """The real driver, against that server, without retries of its own."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)

    def opened(name, port=port):
        options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "test", "secret": "test"}
        options["config_kwargs"] = {"retries": {"total_max_attempts": 1}, "proxies": {}}
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        return TensorFiles(f"s3://{name}/runs")

    return opened


@pytest.mark.parametrize(
    "reply", ["500-InternalError", "502-Unheard", "503-SlowDown", "400-RequestTimeout", "drop"]
)
def test_s3_is_waited_for(bucket, reply):
    files = bucket(reply)
    assert next(patiently(lambda: files.write("weights", b"content"))).kind == "waiting"


def test_s3_that_does_not_listen_is_waited_for(bucket):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        files = bucket("runs", closed.getsockname()[1])
        assert next(patiently(lambda: files.read("weights"))).kind == "waiting"


@pytest.mark.parametrize(
    "reply", ["403-InvalidAccessKeyId", "404-NoSuchBucket", "400-Unheard", "501-NotImplemented"]
)
def test_s3_that_refuses_fails_the_run(bucket, reply):
    files = bucket(reply)
    with pytest.raises(StoreError, match=reply[4:]):
        next(patiently(lambda: files.write("weights", b"content")))
    with pytest.raises(StoreError):
        next(patiently(lambda: files.read("weights")))


def test_a_missing_object_is_damage_and_missing_credentials_last(bucket):
    with pytest.raises(DamagedError, match="is missing"):
        next(patiently(lambda: bucket("404-NoSuchKey").read("weights")))
    assert not passes(NoCredentialsError())

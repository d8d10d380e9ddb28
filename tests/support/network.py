import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

HUB_MODEL = "timm/resnet18.a1_in1k"


@pytest.fixture(autouse=True)
def loopback_only(request, monkeypatch):
    """A mistake in a test or in the product must not turn into a real download."""
    if "hub_model" in request.fixturenames:
        return
    look_up = socket.getaddrinfo

    def local(host, *more, **options):
        if host not in ("127.0.0.1", "localhost"):
            pytest.fail(f"this test tried to reach {host}")
        return look_up(host, *more, **options)

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(socket, "getaddrinfo", local)


@pytest.fixture
def hub_model():
    """The one model that tests fetch from Hugging Face. Only slow tests may use it."""
    return HUB_MODEL


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STABGAP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def host(tmp_path):
    """Serves `host.folder` at `host.url`, and lists the paths asked for in `host.asked`.

    The next `host.breaks` answers stop half way. `host.starts` has where each range began.
    """

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            if not (server.breaks or "Range" in self.headers):
                super().do_GET()
                return
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            server.starts.append(start)
            rest = (folder / self.path[1:]).read_bytes()[start:]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(rest)))
            self.end_headers()
            self.wfile.write(rest[: len(rest) // 2] if server.breaks else rest)
            server.breaks = max(0, server.breaks - 1)

        def log_message(self, *_):
            pass

    folder = tmp_path / "host"
    folder.mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        server.folder, server.asked, server.starts, server.breaks = folder, [], [], 0
        server.url = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()

"""Vega-Lite to SVG, PNG or PDF in a child process, which this file also is.

vl-convert holds the interpreter's lock while it draws, which in the service would freeze every
route for seconds. The child is kept, since it takes a second to warm up, and ends with its input.
"""

import atexit
import base64
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from typing import Any, Literal

from stabgap_service.errors import SetupError

Format = Literal["svg", "png", "pdf"]
_BUNDLE = "import sys, vl_convert; sys.stdout.buffer.write(vl_convert.javascript_bundle().encode())"
_building = threading.Lock()


class Converter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None

    def convert(self, figure: dict[str, Any] | str, format: Format, ppi: int = 144) -> bytes:
        """Draw a Vega-Lite spec, or convert the text of an SVG file. `ppi` is a PNG's."""
        request = json.dumps([figure, format, ppi]).encode() + b"\n"
        with self._lock:
            line = self._ask(request)
            if not line.endswith(b"\n"):
                status = self.close()
                raise SetupError(
                    f"the process that draws figures ended with status {status}; "
                    "try again, or draw fewer runs."
                )
        reply = json.loads(line)
        if "error" in reply:
            raise ValueError(reply["error"])
        return base64.b64decode(reply["file"])

    def close(self) -> int | None:
        child, self._child = self._child, None
        if child is None:
            return None
        with suppress(BrokenPipeError), child:  # which closes its pipes, and waits
            child.kill()
        return child.returncode

    def _ask(self, request: bytes) -> bytes:
        if self._child is None or self._child.poll() is not None:
            self.close()
            # In its own session, so that Ctrl-C is the service's alone to handle.
            command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
            self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        assert self._child.stdin and self._child.stdout
        with suppress(BrokenPipeError):
            self._child.stdin.write(request)
            self._child.stdin.flush()
        return self._child.stdout.readline()


_shared = Converter()
atexit.register(_shared.close)
convert = _shared.convert


def vega_script() -> bytes:
    """Return the script that draws figures in a browser, so that the dashboard fetches none."""
    with _building:
        return _build()


@cache
def _build() -> bytes:
    command = [sys.executable, "-P", "-c", _BUNDLE]
    return subprocess.run(command, capture_output=True, check=True).stdout


def _serve() -> None:
    import vl_convert

    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever Vega prints is no reply
    for line in sys.stdin:
        svg, format, ppi = json.loads(line)
        try:
            if not isinstance(svg, str):
                svg = vl_convert.vegalite_to_svg(svg, allowed_base_urls=[])
            if format == "svg":
                file = svg.encode()
            elif format == "png":
                file = vl_convert.svg_to_png(svg, ppi=ppi)
            else:
                file = vl_convert.svg_to_pdf(svg)
            reply = {"file": base64.b64encode(file).decode()}
        except ValueError as error:
            reply = {"error": str(error)}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    _serve()

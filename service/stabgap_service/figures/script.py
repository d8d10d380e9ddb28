"""The script that draws figures in a browser, so that the dashboard fetches none from outside."""

import subprocess
import sys
import threading
from functools import cache

_BUNDLE = "import sys, vl_convert; sys.stdout.buffer.write(vl_convert.javascript_bundle().encode())"
_building = threading.Lock()


def vega_script() -> bytes:
    with _building:
        return _build()


@cache
def _build() -> bytes:
    # Bundling holds the interpreter's lock for seconds, which here would freeze every route.
    command = [sys.executable, "-P", "-c", _BUNDLE]
    return subprocess.run(command, capture_output=True, check=True).stdout

"""Serve while the parent process lives. The first line of output is the URL, or why not."""

import os
import signal
import sys
import time

from stabgap.errors import StabgapError
from stabgap_api.server import serving
from stabgap_service.settings import load_settings


def main() -> None:
    parent = os.getppid()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a plug-in may print
    try:
        with serving(load_settings(), quiet=True) as running:
            with answer:
                print(running.url, file=answer)
            while os.getppid() == parent:
                time.sleep(0.5)
    except StabgapError as error:
        print(" ".join(str(error).split()), file=answer, flush=True)


if __name__ == "__main__":
    main()

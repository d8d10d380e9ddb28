"""Python imports this as it starts, so stabgap is in place however the command reaches Python."""

import importlib
import os
import sys

if __name__ == "sitecustomize":
    if sys.version_info >= (3, 8):  # noqa: UP036 (a command may also start an older Python)
        importlib.import_module("stabgap_inside.startup").start()
    # This file hides the environment's own sitecustomize, which must still run.
    here = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [folder for folder in sys.path if folder != here]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        sys.modules[__name__] = this
        if getattr(error, "name", __name__) != __name__:
            raise

"""A child process that imports stored code to check a spec, so that the API never does."""

import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from stabgap import stored_code
from stabgap.errors import SpecError, StabgapError
from stabgap_service.settings import Settings

T = TypeVar("T")
_TORCH_SECONDS = 60
"""Its import is no fault of the code."""
_LAST_WORDS = 2000


def with_code(settings: Settings, archive: bytes, work: Callable[[], T]) -> T:
    """The result of `work`, which must pickle, with the code and the plug-ins loaded."""
    seconds = settings.plugin_seconds + _TORCH_SECONDS
    with tempfile.TemporaryDirectory(prefix="stabgap-code-") as name:
        asked, answer, said = (Path(name, own) for own in ("asked", "answer", "said"))
        asked.write_bytes(pickle.dumps((archive, settings.plugin_names, work)))
        command = [sys.executable, "-P", "-m", __name__, name]
        try:
            with said.open("wb") as out:
                ended = subprocess.run(
                    command, stdin=subprocess.DEVNULL, stdout=out, stderr=out, timeout=seconds
                )
        except subprocess.TimeoutExpired:
            raise SpecError(
                "code",
                f"it is still being imported after {seconds:g} s. A file that registers something "
                'is imported, so put its own work under `if __name__ == "__main__"`.',
            ) from None
        if not answer.exists():
            words = said.read_bytes()[-_LAST_WORDS:].decode(errors="replace")
            raise SpecError("code", f"it ended its process with status {ended.returncode}. {words}")
        # The child has this process's rights already, so its pickle adds no risk.
        result: T = pickle.loads(answer.read_bytes())
    if isinstance(result, StabgapError):
        raise result
    return result


def _answer(folder: Path) -> Any:
    from stabgap.resolve.catalog import require_plugins

    archive, plugins, work = pickle.loads((folder / "asked").read_bytes())
    try:
        require_plugins([*plugins, *stored_code.install(archive, folder / "code")])
        return work()
    except SpecError as error:
        return SpecError(*error.problems[0], *error.problems[1:])  # never a class of the code's
    except Exception as error:  # the code can raise anything
        frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
        own = [frame for frame in frames if frame.filename.startswith(f"{folder}/code/")]
        where = f" (at {own[-1].filename}, line {own[-1].lineno})" if own else ""
        what = str(error) if isinstance(error, StabgapError) else repr(error)
        return SpecError("code", (what + where).replace(f"{folder}/code/", ""))


if __name__ == "__main__":
    Path(sys.argv[1], "answer").write_bytes(pickle.dumps(_answer(Path(sys.argv[1]))))

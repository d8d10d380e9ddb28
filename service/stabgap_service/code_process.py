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
"""This is added to the deadline, since importing torch is no fault of the code."""
_OUTPUT_SHOWN = 2000


def with_code(settings: Settings, archive: bytes, work: Callable[[], T]) -> T:
    """Call `work` in a child that has the code and the plug-ins. It and its result must pickle."""
    seconds = settings.plugin_seconds + _TORCH_SECONDS
    with tempfile.TemporaryDirectory(prefix="stabgap-code-") as name:
        asked, answer, said = (Path(name, file) for file in ("asked", "answer", "said"))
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
            words = said.read_bytes()[-_OUTPUT_SHOWN:].decode(errors="replace")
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
        files = stored_code.unpack(archive)
        stored_code.write(files, folder / "code")
        require_plugins([*plugins, *stored_code.make_importable(files, folder / "code")])
        return work()
    except SpecError as error:
        return SpecError(*error.problems[0], *error.problems[1:])  # never a class of the code's
    except Exception as error:  # the code can raise anything
        frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
        in_code = [frame for frame in frames if frame.filename.startswith(f"{folder}/code/")]
        where = f" (at {in_code[-1].filename}, line {in_code[-1].lineno})" if in_code else ""
        what = str(error) if isinstance(error, StabgapError) else repr(error)
        return SpecError("code", (what + where).replace(f"{folder}/code/", ""))


if __name__ == "__main__":
    Path(sys.argv[1], "answer").write_bytes(pickle.dumps(_answer(Path(sys.argv[1]))))

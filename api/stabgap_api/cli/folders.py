"""Commands that carry runs to and from other places: import, bundle and sync."""

import io
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from stabgap.errors import ServiceError, StabgapError, how_to_install
from stabgap.runs.events import ENDED
from stabgap_api.cli.common import AsJson, ExperimentId, connected, count_runs, get
from stabgap_api.cli.output import complain, print_json, say

if TYPE_CHECKING:
    from stabgap.client import Client

WeightsOption = Annotated[bool, typer.Option(help="Include the weights from each task's end.")]
_ABOUT_THE_FOLDER = (403, 408, 409, 413, 422)
"""The HTTP statuses after which the next folder may still be taken."""
_STORING_SECONDS = 3600
_FOLLOW_SECONDS = 10


def import_(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Run folders, or folders that hold some.")
    ],
    weights: WeightsOption = True,
    as_json: AsJson = False,
) -> None:
    """Store every run folder found below DIR. Importing again adds only what is new.

    A folder that is refused stores nothing, and the others go on. Exits 1 if any was refused.
    """
    found = _in_order([folder for top in folders for folder in _below(top.expanduser())])
    answers = []
    with connected(create=True) as client:
        for folder in found:
            try:
                answer = _send(client, folder, weights=weights)
            except StabgapError as error:
                if isinstance(error, ServiceError) and error.status not in _ABOUT_THE_FOLDER:
                    raise
                complain(f"{folder}: {error}")
                continue
            answers.append({"folder": str(folder)} | answer)
            if not as_json:
                say(f"{folder}: {_describe(answer)}")
    if as_json:
        print_json(answers)
    else:
        _sum_up(answers, refused=len(found) - len(answers))
    if len(answers) < len(found):
        raise typer.Exit(1)


def bundle(
    experiment: ExperimentId,
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="DIR", help="Write each run's folder in here.")
    ],
    weights: WeightsOption = True,
) -> None:
    """Write an experiment as run folders, which `stabgap import` stores anywhere else."""
    from stabgap.runs.archive import unpack
    from stabgap.runs.schema import folder_name

    out = out.expanduser()
    with connected() as client:
        runs = client.experiment(experiment)["runs"]
        targets = {run["id"]: out / folder_name(run["variant"], run["seed"]) for run in runs}
        if taken := next((path for path in targets.values() if path.exists()), None):
            raise StabgapError(f"{taken} exists; use another --out, or delete it.")
        try:
            out.mkdir(parents=True, exist_ok=True)
            # Each folder is whole before it gets its name.
            with tempfile.TemporaryDirectory(dir=out, prefix=".bundle-") as drafts:
                for run_id, target in targets.items():
                    (draft := Path(drafts, target.name)).mkdir()
                    chunks = client.download(f"/v1/runs/{run_id}/folder", weights=weights)
                    unpack(chunks, draft)
                for target in targets.values():
                    Path(drafts, target.name).rename(target)
        except OSError as error:
            raise StabgapError(f"cannot write to {out}: {error.strerror}.") from None
    say(f"Wrote {count_runs(len(runs))} to {out}; `stabgap import` stores them elsewhere.")
    statuses = (run["status"] for run in runs)
    if others := Counter(status for status in statuses if status not in ("succeeded", "halved")):
        listed = ", ".join(f"{count} {status}" for status, count in others.items())
        complain(f"not every run has succeeded: {listed}.", "warning")


def sync(
    experiment: ExperimentId,
    tracker: Annotated[Literal["tensorboard", "mlflow", "wandb"], typer.Argument()],
    to: Annotated[
        str | None, typer.Option(help="Copy to this TensorBoard folder, MLflow URI or W&B project.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep copying until the experiment has ended.")
    ] = False,
) -> None:
    """Copy an experiment's rows and settings to another tracker. Repeat it to update them."""
    from stabgap_api.trackers.copying import copy

    try:
        module = import_module(f"stabgap_api.trackers.{tracker}")
    except ImportError as error:
        raise StabgapError(f"{error}; {how_to_install(tracker)}") from None
    target = getattr(module, f"{tracker.capitalize()}Tracker")(to)
    seen: dict[int, object] = {}
    points = 0
    with connected(dispatch=follow) as client:
        while True:
            found = client.experiment(experiment)
            for run in found["runs"]:
                if not run["attempt"] or seen.get(run["id"]) == run:
                    continue
                try:
                    points += copy(client, found, run["id"], target)
                except StabgapError:
                    raise
                except Exception as error:  # each library has errors of its own
                    raise StabgapError(f"{tracker} did not take run {run['id']}: {error}") from None
                seen[run["id"]] = run
            if not follow or found["status"] in ENDED:
                break
            time.sleep(_FOLLOW_SECONDS)
    say(f"Copied {points:,} new points of experiment {experiment} to {tracker}.")


def _below(top: Path) -> list[Path]:
    from stabgap.runs.schema import HEADER

    if not top.is_dir():
        raise StabgapError(f"{top} is not a folder; name a run folder, or one that holds some.")
    if not (found := list(_search(top))):
        raise StabgapError(
            f"there is no run folder in {top}. One holds {HEADER}; `stabgap train`, "
            "`stabgap bundle` and `stabgap.Monitor` write them."
        )
    return found


def _search(top: Path) -> Iterator[Path]:
    from stabgap.runs.schema import EVENTS, HEADER

    def unreadable(error: OSError) -> None:
        raise StabgapError(f"cannot look in {error.filename}: {error.strerror}.")

    seen = set()
    for folder, inside, names in os.walk(top, onerror=unreadable, followlinks=True):
        real = os.path.realpath(folder)
        inside[:] = [] if real in seen else sorted(name for name in inside if name[0] != ".")
        # Events that have lost their header are to be refused, not passed over.
        if real not in seen and (HEADER in names or {EVENTS, ".lock"} <= set(names)):
            yield Path(folder)
        seen.add(real)


def _in_order(folders: list[Path]) -> list[Path]:
    """Sort folders, each once, so that runs get ids in their spec's order."""
    from stabgap.runs.schema import FolderError, RunHeader

    experiments: dict[str, int] = {}

    def place(folder: Path) -> tuple[int, int, float]:
        try:
            header = RunHeader.read(folder)
        except FolderError:  # it is reported when the folder's turn comes
            return -1, 0, 0
        number = experiments.setdefault(header.experiment, len(experiments))
        return number, header.index, header.created_at.timestamp()

    return sorted({folder.resolve(): folder for folder in folders}.values(), key=place)


def _send(client: "Client", folder: Path, *, weights: bool) -> dict[str, Any]:
    from stabgap.runs.archive import MEDIA_TYPE, Archive, ArchiveMember
    from stabgap.runs.folder import read
    from stabgap.runs.schema import EVENTS, HEADER, FolderError

    history = read(folder, rows="skip")  # the service checks them
    sent_before = get(client, f"/v1/imports/{history.header.uuid}")["files"]
    try:
        sizes = {folder / HEADER: (folder / HEADER).stat().st_size, folder / EVENTS: history.size}
        for file in history.state.weights_files:
            if weights and file["path"] not in sent_before:
                sizes[history.locate(file)] = file["bytes"]
        members = [ArchiveMember(f.name, size, partial(io.FileIO, f)) for f, size in sizes.items()]
        archive = Archive(members)
        headers = {"Content-Type": MEDIA_TYPE, "Content-Length": str(archive.size)}
        options = {"params": {"weights": weights}, "headers": headers, "content": archive}
        response = client.request("POST", "/v1/imports", timeout=_STORING_SECONDS, **options)
    except OSError as error:
        raise FolderError(f"cannot read {error.filename}: {error.strerror}.") from None
    return dict(response.json())


def _describe(answer: dict[str, Any]) -> str:
    run = f"run {answer['run_id']}"
    if answer["outcome"] == "superseded":
        return f"left out, since it did not finish, and {run} has its variant and seed"
    return f"{run}, {answer['status']} ({answer['outcome']})"


def _sum_up(answers: list[dict[str, Any]], refused: int) -> None:
    counts = Counter(answer["outcome"] for answer in answers) + Counter(refused=refused)
    say(f"\n{', '.join(f'{count} {outcome}' for outcome, count in counts.items())}.")
    for number in dict.fromkeys(a["experiment_id"] for a in answers if a["status"] == "succeeded"):
        say(f"Experiment {number}: see `stabgap report {number}`.")

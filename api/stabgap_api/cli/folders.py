"""Commands that carry run folders to and from the database: import and bundle."""

import io
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stabgap.errors import ServiceError, StabgapError
from stabgap_api.cli.control import Required
from stabgap_api.cli.output import complain, print_json, say
from stabgap_api.cli.session import AsJson, connected, get
from stabgap_api.cli.start import count_runs

if TYPE_CHECKING:
    from stabgap.client import Client

Weights = Annotated[bool, typer.Option(help="With the weights of each task's end.")]
_ABOUT_THE_FOLDER = (409, 413, 422)
_STORING_SECONDS = 3600


def import_(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Run folders, or folders that hold some.")
    ],
    weights: Weights = True,
    as_json: AsJson = False,
) -> None:
    """Store every run folder found below DIR. Importing again adds only what is new.

    A folder that is refused stores nothing, and the others go on. Exits 0 only if none was.
    """
    found, answers = _in_order([own for top in folders for own in _below(top.expanduser())]), []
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
                state = "unfinished" if answer["status"] == "cancelled" else answer["status"]
                say(f"{folder}: run {answer['run_id']}, {state} ({answer['outcome']})")
    if as_json:
        print_json(answers)
    else:
        _sum_up(answers, refused=len(found) - len(answers))
    if len(answers) < len(found):
        raise typer.Exit(1)


def bundle(
    experiment: Required,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="Gets a folder a run.")],
    weights: Weights = True,
) -> None:
    """Write an experiment as run folders, which `stabgap import` stores anywhere else."""
    from stabgap.run_folder.archive import unpack
    from stabgap.run_folder.header import folder_name

    out = out.expanduser()
    with connected() as client:
        runs = client.experiment(experiment)["runs"]
        targets = {own["id"]: out / folder_name(own["variant"], own["seed"]) for own in runs}
        if taken := next((path for path in targets.values() if path.exists()), None):
            raise StabgapError(f"{taken} exists; use another --out, or delete it.")
        try:
            out.mkdir(parents=True, exist_ok=True)
            # Each folder is whole before it gets its name.
            with tempfile.TemporaryDirectory(dir=out, prefix=".bundle-") as drafts:
                for run_id, target in targets.items():
                    (draft := Path(drafts, target.name)).mkdir()
                    chunks = client.download(f"/v1/runs/{run_id}/folder", weights=weights)
                    unpack(chunks, draft, limited=False)
                for target in targets.values():
                    Path(drafts, target.name).rename(target)
        except OSError as error:
            raise StabgapError(f"cannot write to {out}: {error.strerror}.") from None
    say(f"Wrote {count_runs(len(runs))} to {out}; `stabgap import` stores them elsewhere.")
    if others := Counter(own["status"] for own in runs if own["status"] != "succeeded"):
        listed = ", ".join(f"{count} {status}" for status, count in others.items())
        complain(f"not every run has succeeded: {listed}.", "warning")


def _below(top: Path) -> list[Path]:
    from stabgap.run_folder.header import HEADER

    if not top.is_dir():
        raise StabgapError(f"{top} is not a folder; name a run folder, or one that holds some.")
    if not (found := list(_search(top))):
        raise StabgapError(
            f"there is no run folder in {top}. One holds {HEADER}; `stabgap train`, "
            "`stabgap bundle` and `stabgap.Monitor` write them."
        )
    return found


def _search(top: Path) -> Iterator[Path]:
    from stabgap.run_folder.header import EVENTS, HEADER

    def unreadable(error: OSError) -> None:
        raise StabgapError(f"cannot look in {error.filename}: {error.strerror}.")

    seen = set()
    for folder, inside, names in os.walk(top, onerror=unreadable, followlinks=True):
        real = os.path.realpath(folder)
        inside[:] = [] if real in seen else sorted(own for own in inside if own[0] != ".")
        # Events that have lost their header are to be refused, not passed over.
        if real not in seen and (HEADER in names or {EVENTS, ".lock"} <= set(names)):
            yield Path(folder)
        seen.add(real)


def _in_order(folders: list[Path]) -> list[Path]:
    """Each once. Runs get ids in their spec's order, whichever of them trained first."""
    from stabgap.run_folder import FolderError, Header

    experiments: dict[str, int] = {}

    def place(folder: Path) -> tuple[int, int, float]:
        try:
            header = Header.read(folder)
        except FolderError:  # it is said when the folder's turn comes
            return -1, 0, 0
        number = experiments.setdefault(header.experiment, len(experiments))
        return number, header.index, header.created_at.timestamp()

    return sorted({folder.resolve(): folder for folder in folders}.values(), key=place)


def _send(client: "Client", folder: Path, *, weights: bool) -> dict[str, Any]:
    from stabgap.run_folder import FolderError, read
    from stabgap.run_folder.archive import MEDIA_TYPE, Archive, Member, check_total
    from stabgap.run_folder.header import EVENTS, HEADER

    history = read(folder, limited=True)
    stored = get(client, f"/v1/imports/{history.header.uuid}")["files"]
    lacking = [own for own in history.weights_files if weights and own["path"] not in stored]
    try:
        sizes = {folder / HEADER: (folder / HEADER).stat().st_size, folder / EVENTS: history.size}
        sizes |= {history.locate(own): own["bytes"] for own in lacking}
        members = [Member(file.name, n, partial(io.FileIO, file)) for file, n in sizes.items()]
        archive = Archive(members)
        check_total(archive.size, len(members))
        headers = {"Content-Type": MEDIA_TYPE, "Content-Length": str(archive.size)}
        options = {"params": {"weights": weights}, "headers": headers, "content": archive}
        return dict(
            client.request("POST", "/v1/imports", timeout=_STORING_SECONDS, **options).json()
        )
    except OSError as error:
        raise FolderError(f"cannot read {error.filename}: {error.strerror}.") from None


def _sum_up(answers: list[dict[str, Any]], refused: int) -> None:
    counts = Counter(answer["outcome"] for answer in answers) + Counter(refused=refused)
    say(f"\n{', '.join(f'{count} {outcome}' for outcome, count in counts.items())}.")
    for number in dict.fromkeys(a["experiment_id"] for a in answers if a["status"] == "succeeded"):
        say(f"Experiment {number}: see `stabgap report {number}`.")

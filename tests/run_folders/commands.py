"""The command line in this process, and a database for it to talk to."""

import json
from contextlib import ExitStack
from pathlib import Path

from sqlalchemy import text
from typer.testing import CliRunner

from stabgap import Client, StabgapError
from stabgap_api.cli.main import app
from stabgap_api.server import serving
from stabgap_service.db.database import Database
from stabgap_service.settings import Settings
from support.runs import tiny

SPEC = tiny("training.epochs=2", "evaluation.metrics=[ece]", "evaluation.first_steps=1")
RESULTS = ("metrics", "task_metrics", "confusion", "class_metrics", "scalars", "losses")
RESULTS += ("switches", "drop_parts")
EVERYTHING = (*RESULTS, "stages", "run_classes", "run_params", "probes", "cka", "tsne")


def command(*words, status=0, env=None):
    """What it printed, with the message that `main` would print for an error."""
    done = CliRunner().invoke(app, list(map(str, words)), env=env)
    refused = isinstance(done.exception, StabgapError)
    if done.exception and not refused and not isinstance(done.exception, SystemExit):
        raise done.exception
    said = done.output + (str(done.exception) if refused else "")
    assert done.exit_code == status, said
    return said


def write_spec(folder, spec):
    file = Path(folder, "spec.json")
    file.write_text(json.dumps(spec))
    return file


def events_of(folder):
    return [json.loads(line) for line in (folder / "events.jsonl").read_bytes().splitlines()]


def write_events(folder, events):
    (folder / "events.jsonl").write_text("".join(f"{json.dumps(event)}\n" for event in events))


def edit_header(folder, **changes):
    file = folder / "stabgap-run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


class Site:
    def __init__(self, home, **backend):
        self.settings = Settings(home=home, **backend)

    def __enter__(self):
        with ExitStack() as stack:
            running = stack.enter_context(serving(self.settings, dispatch=False, quiet=True))
            self.client = stack.enter_context(Client(running.url, running.token))
            self.env = {"STABGAP_URL": running.url, "STABGAP_TOKEN": running.token}
            self.database = Database(self.settings)
            stack.callback(self.database.engine.dispose)
            self._open = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._open.close()

    def cli(self, *words, status=0):
        return command(*words, status=status, env=self.env)

    def imported(self, *words):
        """The answer for the only folder."""
        [answer] = json.loads(self.cli("import", *words, "--json"))
        return answer

    def rows(self, query, **parameters):
        with self.database.read() as conn:
            return [dict(row) for row in conn.execute(text(query), parameters).mappings()]

    def tables(self, run_id, names=EVERYTHING):
        query = "SELECT * FROM {} WHERE run_id = :id"
        return {name: comparable(self.rows(query.format(name), id=run_id)) for name in names}

    def files(self):
        found = Path(self.database.artifact_root).rglob("*")
        return sorted(path.name for path in found if path.is_file() and path.name[0] != ".")

    def everything(self):
        """Each row and file that an import can touch."""
        names = ("experiments", "runs", "attempts", "artifacts", "events", "analyses", *EVERYTHING)
        rows = {name: sorted(map(str, self.rows(f"SELECT * FROM {name}"))) for name in names}
        return rows | {"files": self.files()}


def comparable(rows):
    """SQLite has no booleans, and a missing column is NULL."""
    plain = (
        sorted(
            (key, int(value) if key == "task_end" else value)
            for key, value in row.items()
            if value is not None and not key.endswith("run_id")
        )
        for row in rows
    )
    return sorted(plain, key=str)

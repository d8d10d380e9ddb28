"""`stabgap serve` as a process of its own."""

import secrets
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
from sqlalchemy import text

from stabgap import Client
from stabgap.runs.events import ENDED
from stabgap_service.db.database import Database
from stabgap_service.db.query import create_reader
from stabgap_service.db.schema import open_database
from stabgap_service.dispatch import supervisor
from stabgap_service.settings import Settings
from support.processes import BIN, clean_environment, free_port, kill_all, marked, until

PLUGIN = Path(__file__).with_name("gated.py")


class Service:
    """Settings are keywords, named as the variables are but for the prefix."""

    def __init__(self, folder, environment=None, **settings):
        self.folder, self.port, self.mark = Path(folder), free_port(), secrets.token_hex(8)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.home, self.log = self.folder / "home", self.folder / "serve.log"
        self.url = f"http://127.0.0.1:{self.port}"
        self.token, self.read_token = secrets.token_hex(12), secrets.token_hex(12)
        usual = {"home": self.home, "token": self.token, "read_token": self.read_token}
        usual |= {"cpus": 2, "gpus": 0, "plugins": str(PLUGIN), "retry_seconds": 0.1}
        settings = {k: str(v) for k, v in (usual | {"data_root": self.folder} | settings).items()}
        self.env = clean_environment() | (environment or {}) | {"STABGAP_TEST_MARK": self.mark}
        self.env |= {f"STABGAP_{key.upper()}": value for key, value in settings.items()}
        self.database = Database(Settings(**settings))
        if "sql_url" in settings:
            create_reader(open_database(self.database.settings))
        self.client = Client(self.url, self.token)
        headers = {"Authorization": f"Bearer {self.token}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.process = None

    def command(self):
        return [BIN / "stabgap", "serve", "--port", str(self.port)]

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command(), env=self.env, cwd=self.folder, stdout=log, stderr=log
            )
        until(self._answers, "the service to answer")
        return self

    def _answers(self):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(httpx.TransportError):
            return self.http.get("/healthz").is_success
        return False

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(120)

    def close(self):
        try:
            if self.process and self.process.poll() is None:
                self.process.send_signal(signal.SIGCONT)
                self.stop()
        finally:
            kill_all(lambda: marked(self.mark))
            self.client.close()
            self.http.close()
            self.database.engine.dispose()

    def ready(self):
        until(lambda: self.http.get("/readyz").is_success, "the service to have Ray")
        return self

    def dispatcher(self):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if supervisor.__name__ in child.cmdline())

    def submit(self, spec):
        """The id of the spec's first run."""
        return self.client.submit(spec)["runs"][0]["id"]

    def finish(self, spec, timeout=500):
        return self.client.wait(self.client.submit(spec), timeout=timeout)

    def run_when(self, run_id, condition):
        return until(lambda: condition(run := self.client.run(run_id)) and run, f"run {run_id}")

    def ended(self, run_id):
        return self.run_when(run_id, lambda run: run["status"] in ENDED)

    def logs(self, run_id):
        return "\n".join(line["message"] for line in self.client.pages(f"/v1/runs/{run_id}/logs"))

    def rows(self, query, **parameters):
        with self.database.read() as conn:
            return [dict(row) for row in conn.execute(text(query), parameters).mappings()]

    def cli(self, *words, **options):
        options = {"cwd": self.folder, "env": self.env, "timeout": 500} | options
        command = [BIN / "stabgap", *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, **options)

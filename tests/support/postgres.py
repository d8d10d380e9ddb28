"""A PostgreSQL server of our own, on loopback."""

import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg

from support.processes import free_port


def programs():
    """The folder with the server's programs, which Debian keeps off the PATH."""
    if found := shutil.which("initdb"):
        return Path(found).resolve().parent
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return debian[-1].parent if debian else None


class Postgres:
    def __init__(self, *, durable=True):
        """Unless it is `durable` it never waits for the disk, which only a power cut would show."""
        self.durable = durable
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="stabgap-pg")), free_port()
        self.password = secrets.token_hex(8)
        self.user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        (self.folder / "password").write_text(self.password)
        if self.user:
            shutil.chown(self.folder, self.user)
        login = ["--username=stabgap", "--pwfile=password", "--auth=scram-sha-256"]
        self._call("initdb", "-D", "data", "--no-sync", "--encoding=UTF8", "--locale=C", *login)
        self.start()

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self.folder} -c max_connections=300"
        options += "" if self.durable else " -c fsync=off"
        self._call("pg_ctl", "start", "-w", "-D", "data", "-l", "log", "-o", options)

    def stop(self):
        self._call("pg_ctl", "stop", "-D", "data", "-m", "immediate")

    def close(self):
        if (self.folder / "data" / "postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.folder)

    def url(self, database, user="stabgap", password=None):
        return f"postgresql://{user}:{password or self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """The settings for an empty database and its select-only login."""
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as conn:
            conn.execute(f"CREATE DATABASE {name}")
        reader = self.url(name, f"{name}_reader", secrets.token_hex(8))
        return {"database_url": self.url(name), "sql_url": reader}

    def drop_database(self, settings):
        with psycopg.connect(self.url("postgres"), autocommit=True) as conn:
            conn.execute(f"DROP DATABASE {settings['database_url'].rpartition('/')[2]} (FORCE)")

    def _call(self, program, *words):
        command = [programs() / program, *words]
        subprocess.run(command, cwd=self.folder, user=self.user, check=True, capture_output=True)

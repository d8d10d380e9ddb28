"""Settings, from STABGAP_* variables. The descriptions are the reference in docs/settings.md."""

import os
import re
import secrets
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pydantic import Field, SecretStr, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from stabgap_service.errors import SetupError


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="STABGAP_", env_ignore_empty=True, frozen=True)

    home: Path = Field(Path(".stabgap"), description="Holds the database, token and artifacts.")
    database_url: SecretStr | None = Field(None, description="Default: SQLite in the home folder.")
    sql_url: SecretStr | None = Field(None, description="PostgreSQL's select-only login, for SQL.")
    ray_address: str | None = Field(None, description="A head's host:port. Default: a private Ray.")
    ray_host: str | None = Field(None, description="Where workers reach the private Ray.")
    cpus: int | None = Field(None, ge=1, description="Of the private Ray. Default: all granted.")
    gpus: int | None = Field(None, ge=0, description="Likewise.")
    data_root: Path = Field(Path(), description="Where a relative `data.path` starts.")
    artifacts: str | None = Field(None, description="A folder or fsspec URL that workers reach.")
    token: SecretStr | None = Field(None, description="Default: generated in the home folder.")
    read_token: SecretStr | None = Field(None, description="A second token that only reads.")
    path_prefix: str = Field("", description="The path under which a proxy shows the service.")
    plugins: str = Field("", description="Modules or .py files to import, split by commas.")
    allow_code: bool = Field(False, description="Take stored code although bound beyond loopback.")
    share_first_task: bool = Field(True, description="Train a first task once for all variants.")
    shared_bytes: int = Field(4 << 30, ge=0, description="Most that shared first tasks may take.")
    max_pending: int = Field(
        16, ge=1, le=4096, description="Actors asked of an autoscaler at once."
    )
    fake_gpus: bool = Field(False, description="Train on the CPU where a declared GPU is absent.")
    max_retries: int = Field(5, ge=0, description="Lost attempts in a row without a checkpoint.")
    retry_seconds: float = Field(2, ge=0, description="The first backoff; it doubles up to 5 min.")
    heartbeat_seconds: float = Field(60, gt=0, description="Silence after which an actor is lost.")
    stall_seconds: float = Field(1800, gt=0, description="Without progress, likewise.")
    idle_seconds: float = Field(30, ge=0, le=1800, description="How long an idle actor is kept.")
    lease_seconds: float = Field(15, ge=1, description="Until a silent dispatcher is replaced.")
    lock_seconds: float = Field(10, gt=0, description="Longest wait for a database lock.")
    plugin_seconds: float = Field(60, gt=0, description="Longest wait for plug-ins to import.")
    sql_seconds: float = Field(10, gt=0, description="Deadline of a user's query.")
    sql_rows: int = Field(100_000, ge=1, description="Most rows that a query returns.")
    sql_bytes: int = Field(32 << 20, ge=1024, description="Most bytes that a query returns.")
    log_level: str = Field(
        "info", pattern="(?i)^(debug|info|warning|error)$", description="Of logs."
    )

    @field_validator("home", "data_root")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().absolute()

    @field_validator("ray_address")
    @classmethod
    def _head(cls, address: str | None) -> str | None:
        if address and not re.fullmatch(r"[^/\s]+:\d{1,5}", address):
            raise ValueError("give the head's host:port, such as ray-head:6379, with no scheme")
        return address

    @field_validator("path_prefix")
    @classmethod
    def _prefix(cls, path: str) -> str:
        if re.search(r"://|[?#\s]", path):
            raise ValueError("give the path alone, such as /node/gpu07/8000")
        return f"/{unquote(path).strip('/')}".rstrip("/")

    @field_validator("ray_host")
    @classmethod
    def _host(cls, host: str | None, others: ValidationInfo) -> str | None:
        if host and not re.fullmatch(r"[\w.-]+", host):
            raise ValueError("give this machine's name or IPv4 address, with no scheme or port")
        if host and others.data.get("ray_address"):
            raise ValueError("it is for a private Ray; unset it, or STABGAP_RAY_ADDRESS")
        return host

    @field_validator("artifacts")
    @classmethod
    def _url(cls, place: str | None) -> str | None:
        local = place is not None and "://" not in place
        return str(Path(place).expanduser().absolute()) if place and local else place

    @property
    def plugin_names(self) -> list[str]:
        names = [name.strip() for name in self.plugins.split(",") if name.strip()]
        return [str(Path(n).expanduser().absolute()) if n.endswith(".py") else n for n in names]

    def artifact_root(self, database_id: str) -> str:
        """Scoped by the database, so that several can share one store."""
        return f"{(self.artifacts or str(self.home / 'artifacts')).rstrip('/')}/{database_id}"

    def make_home(self) -> Path:
        try:
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"STABGAP_HOME: cannot make {self.home}: {error.strerror}.") from None
        if not os.access(self.home, os.W_OK):
            raise SetupError(
                f"STABGAP_HOME: {self.home} is read-only, and the service keeps its files there; "
                "make it writable, or set STABGAP_HOME to a folder that is."
            )
        return self.home

    def access_token(self) -> str:
        """The stated token, or the one in the home folder, which is made on first use."""
        if self.token:
            return self.token.get_secret_value()
        file = self.home / "token"
        if not file.exists():
            self.make_home()
            draft = file.with_suffix(f".{os.getpid()}")
            draft.touch(mode=0o600)
            draft.write_text(secrets.token_urlsafe(32))
            try:
                file.hardlink_to(draft)  # fails, rather than replaces, if another start won
            except FileExistsError:
                pass
            except OSError:  # a file system without links
                draft.replace(file)
            draft.unlink(missing_ok=True)
        if not (token := file.read_text().strip()):
            raise SetupError(f"{file} is empty; delete it to get a new token.")
        return token

    def revealed(self) -> dict[str, Any]:
        """As JSON, secrets included, for the dispatcher's process."""
        hidden = {k: v.get_secret_value() for k, v in self if isinstance(v, SecretStr)}
        return self.model_dump(mode="json") | hidden


def load_settings(**stated: Any) -> Settings:
    try:
        return Settings(**stated)
    except ValidationError as invalid:
        lines = (f"STABGAP_{str(e['loc'][0]).upper()}: {e['msg']}." for e in invalid.errors())
        raise SetupError("\n".join(lines).replace("Value error, ", "")) from None

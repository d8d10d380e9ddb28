"""Settings, from STABGAP_* variables. docs/generate.py copies the descriptions into the manual."""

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
    model_config = SettingsConfigDict(
        env_prefix="STABGAP_", env_ignore_empty=True, frozen=True, use_attribute_docstrings=True
    )

    home: Path = Path(".stabgap")
    """The folder for the database, the token, and the checkpoints and weights."""
    database_url: SecretStr | None = None
    """`sqlite:///FILE` or `postgresql://USER:PASSWORD@HOST/DATABASE`. If unset, it is the SQLite
    file `stabgap.db` in the home folder."""
    sql_url: SecretStr | None = None
    """On PostgreSQL, the URL of the read-only login that runs users' SQL."""
    ray_address: str | None = None
    """The `host:port` of a Ray cluster's head, whose token comes from `RAY_AUTH_TOKEN` or
    `~/.ray/auth_token`. If unset, the service starts a private Ray."""
    ray_host: str | None = None
    """This machine's name or IPv4 address, at which the private Ray then listens for workers."""
    cpus: int | None = Field(None, ge=1)
    """The CPUs of the private Ray. If unset, it has all that were granted, or none with
    `STABGAP_RAY_HOST`."""
    gpus: int | None = Field(None, ge=0)
    """The GPUs of the private Ray. If unset, it has all that were granted, or none if it has no
    CPUs."""
    data_root: Path = Path()
    """The folder from which a relative `data.path` starts."""
    artifacts: str | None = None
    """The artifact store: a folder, or an fsspec URL such as `s3://BUCKET/PATH`, that all workers
    reach. If unset, it is in the home folder."""
    token: SecretStr | None = None
    """For the service, the token that may do everything; if unset, one is made in the home folder.
    For a client, the token that it sends."""
    read_token: SecretStr | None = None
    """A second token, which may only read and run SQL."""
    path_prefix: str = ""
    """The path under which a proxy shows the service, if the proxy does not remove it."""
    plugins: str = ""
    """Your plug-ins: modules or `.py` files, separated by commas."""
    allow_code: bool = False
    """Whether to accept stored code although the service is open to other machines."""
    share_first_task: bool = True
    """Whether runs that would train the same first task train it once, and copy it."""
    shared_bytes: int = Field(4 << 30, ge=0)
    """The most bytes that those copies may take. The oldest go first."""
    max_pending: int = Field(16, ge=1, le=4096)
    """How many actors of each size Ray's autoscaler is asked for at once. Raise it to grow a
    cluster faster."""
    fake_gpus: bool = False
    """For tests of scheduling: runs that are granted a GPU train on the CPU."""
    max_retries: int = Field(5, ge=0)
    """A run fails after this many retries in a row without a new checkpoint."""
    retry_seconds: float = Field(2, ge=0)
    """The wait before the first retry. It doubles each time, up to 5 minutes."""
    hold_out_seconds: float = Field(60, gt=0, le=1800)
    """How long a faulty or occupied GPU is held out before it is probed again; at most 1800."""
    heartbeat_seconds: float = Field(60, gt=0)
    """An actor that does not answer for this long is replaced."""
    stall_seconds: float = Field(1800, gt=0)
    """An actor that makes no progress for this long is replaced, unless it waits for storage."""
    idle_seconds: float = Field(30, ge=0, le=1800)
    """How long an idle actor is kept for the next run; at most 1800."""
    lease_seconds: float = Field(15, ge=1)
    """How long a dispatcher may be silent before another takes over."""
    lock_seconds: float = Field(10, gt=0)
    """The longest wait for a database lock."""
    plugin_seconds: float = Field(60, gt=0)
    """The longest wait for the plug-ins to be imported."""
    sql_seconds: float = Field(10, gt=0)
    """A user's query is stopped after this long."""
    sql_rows: int = Field(100_000, ge=1)
    """A query whose answer has more rows than this is refused."""
    sql_bytes: int = Field(32 << 20, ge=1024)
    """A query whose answer has more bytes than this is refused."""
    log_level: str = Field("info", pattern="(?i)^(debug|info|warning|error)$")
    """`debug`, `info`, `warning` or `error`. `debug` also logs each GET request."""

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
    def cluster_can_grow(self) -> bool:
        return bool(self.ray_address or self.ray_host)

    @property
    def plugin_names(self) -> list[str]:
        names = [name.strip() for name in self.plugins.split(",") if name.strip()]
        return [str(Path(n).expanduser().absolute()) if n.endswith(".py") else n for n in names]

    def artifact_root(self, database_id: str) -> str:
        """Return a database's own folder in the store, which several databases can share."""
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
        """Return the stated token, or the one in the home folder, which is made on first use."""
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
        """Return the settings as JSON, secrets included, for the dispatcher's process."""
        hidden = {k: v.get_secret_value() for k, v in self if isinstance(v, SecretStr)}
        return self.model_dump(mode="json") | hidden


def load_settings(**stated: Any) -> Settings:
    try:
        return Settings(**stated)
    except ValidationError as invalid:
        lines = (f"STABGAP_{str(e['loc'][0]).upper()}: {e['msg']}." for e in invalid.errors())
        raise SetupError("\n".join(lines).replace("Value error, ", "")) from None

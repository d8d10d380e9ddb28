"""The service's logs: one JSON object a line, with no secret in it."""

import json
import logging
import os
import shutil
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from stabgap_workers.text import storable

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "color_message", "_ray_timestamp_ns"}
LOG_BYTES = 10 << 20


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": storable(record.getMessage()),
        }
        line |= {key: value for key, value in vars(record).items() if key not in _STANDARD}
        if record.exc_info:
            line["traceback"] = storable(self.formatException(record.exc_info))
        return json.dumps(line, default=str)


def rotate(file: Path) -> None:
    """Move a large log into one older file. It is copied, since several processes have it open."""
    with suppress(OSError):  # it is absent, or the disk is full, which truncating then helps
        if file.stat().st_size > LOG_BYTES:
            try:
                shutil.copyfile(file, f"{file}.1")
            finally:
                os.truncate(file, 0)


def configure_logs(level: str, file: Path | None = None) -> None:
    if file:
        rotate(file)
    handler = logging.FileHandler(file) if file else logging.StreamHandler()
    handler.setFormatter(_Json())
    logging.basicConfig(handlers=[handler], level="WARNING", force=True)
    logging.getLogger("stabgap").setLevel(level.upper())

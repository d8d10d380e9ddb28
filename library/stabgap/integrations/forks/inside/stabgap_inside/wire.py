"""Messages between a measured process and stabgap's: a JSON header, then its arrays' bytes."""

from __future__ import annotations

import json
import socket
import struct
from pathlib import Path
from typing import Any

FOLDER_VARIABLE = "STABGAP_MEASURE"
"""Names the private folder that holds the plan and the socket."""
PLAN, SOCKET = "plan.json", "socket"
_LENGTH = struct.Struct("<Q")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


def connect(folder: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(None)  # a code base may have set a default, for its downloads
    try:
        connection.connect(str(Path(folder, SOCKET)))
    except OSError:
        connection.close()
        raise
    return connection


def send(connection: socket.socket, message: dict[str, Any]) -> None:
    """Send plain JSON, but for the key `arrays`, which maps names to NumPy arrays."""
    arrays = message.get("arrays", {})
    shapes = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    header = json.dumps({**message, "arrays": shapes}).encode()
    connection.sendall(_LENGTH.pack(len(header)) + header, _NO_SIGPIPE)
    for array in arrays.values():
        connection.sendall(array.ravel().view("u1"), _NO_SIGPIPE)


def receive(connection: socket.socket) -> dict[str, Any]:
    """Return the next message, or raise EOFError if the sender has gone."""
    import numpy as np

    (length,) = _LENGTH.unpack(_filled(connection, bytearray(_LENGTH.size)))
    message: dict[str, Any] = json.loads(_filled(connection, bytearray(length)))
    for name, (dtype, shape) in message["arrays"].items():
        array = message["arrays"][name] = np.empty(shape, dtype)
        _filled(connection, array.reshape(-1).view("u1"))  # NumPy refuses this view of objects
    return message


def _filled(connection: socket.socket, buffer: Any) -> Any:
    rest = memoryview(buffer)
    while len(rest):
        count = connection.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return buffer

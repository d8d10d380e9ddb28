"""Why a job waits or stopped: a code for programs, beside a sentence for people."""

from enum import StrEnum
from typing import NamedTuple


class Code(StrEnum):
    STARTING = "starting"
    NO_FREE_SLOT = "no_free_slot"
    FITS_NO_NODE = "fits_no_node"
    GPU_FAULT = "gpu_fault"
    STORAGE = "storage"
    RETRYING = "retrying"
    INTERRUPTED = "interrupted"
    COMPARING = "comparing"
    HALVED = "halved"
    CANCELLED = "cancelled"
    ERROR = "error"
    GAVE_UP = "gave_up"
    UNFINISHED = "unfinished"
    NO_DISPATCHER = "no_dispatcher"


class Reason(NamedTuple):
    code: Code
    text: str


def columns(reason: Reason | None) -> dict[str, str | None]:
    return {"reason": reason and reason.text, "reason_code": reason and reason.code.value}

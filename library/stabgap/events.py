# MOVED
from stabgap.runs.events import DATA as DATA
from stabgap.runs.events import ENDED as ENDED
from stabgap.runs.events import Event as Event
from stabgap.runs.events import EventKind as Kind  # noqa: F401
from stabgap.runs.events import log as log
from stabgap.runs.events import typed as typed

# MOVED
from stabgap_service.artifact_store import PAUSE_SECONDS as PAUSE_SECONDS
from stabgap_service.artifact_store import Janitor as Janitor

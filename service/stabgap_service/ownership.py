# MOVED
from stabgap_service.artifact_store import adopt as adopt
from stabgap_service.artifact_store import settle as settle

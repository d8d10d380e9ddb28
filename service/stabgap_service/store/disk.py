# MOVED
from stabgap_service.store.experiments import prune as prune
from stabgap_service.store.experiments import usage as usage
from stabgap_service.store.schemas import Usage as Usage

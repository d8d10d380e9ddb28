# MOVED
from stabgap_service.store.experiments import filters as filters

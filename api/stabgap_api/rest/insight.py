# MOVED
from stabgap_api.rest.reports import router as router

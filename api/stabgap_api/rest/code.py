# MOVED
from stabgap_api.rest.dependencies import DIGEST as DIGEST

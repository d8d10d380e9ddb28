# MOVED
from stabgap_api.rest.concurrency import SQL_LIMIT as SQL_LANE
from stabgap_api.rest.concurrency import RESULTS_LIMIT as RESULTS_LANE
from stabgap_api.rest.concurrency import SPECS_LIMIT as SPECS_LANE

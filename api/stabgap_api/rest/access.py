# MOVED
from stabgap_api.rest.dependencies import Caller as Caller
from stabgap_api.rest.dependencies import READER as READER
from stabgap_api.rest.dependencies import WRITER as WRITER
from stabgap_api.rest.dependencies import ADMIN as ADMIN
from stabgap_api.rest.dependencies import CODE_SENDER as CODE_SENDER
from stabgap_api.rest.dependencies import SUBMITTER as SUBMITTER
from stabgap_api.rest.dependencies import EXPERIMENTS_OWNER as EXPERIMENTS_OWNER
from stabgap_api.rest.dependencies import RUNS_OWNER as RUNS_OWNER
from stabgap_api.rest.dependencies import EXPERIMENTS_TRAINER as EXPERIMENTS_TRAINER
from stabgap_api.rest.dependencies import RUNS_TRAINER as RUNS_TRAINER

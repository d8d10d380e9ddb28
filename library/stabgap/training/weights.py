# MOVED
from stabgap.training.checkpoint import PROTOTYPES as PROTOTYPES
from stabgap.training.checkpoint import rebuild as rebuild
from stabgap.training.checkpoint import task_weights as task_weights

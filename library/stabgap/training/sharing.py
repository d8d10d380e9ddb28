# MOVED
from stabgap.training.first_task_cache import first_task_key as first_task_key

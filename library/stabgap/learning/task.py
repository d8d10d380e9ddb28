# MOVED
from stabgap.methods.task import Task as Task

# MOVED
from stabgap.data.task_stream import TaskStream as RunData
from stabgap.data.task_stream import prepare as prepare

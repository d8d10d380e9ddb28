# MOVED
from stabgap.data.task_stream import Part as Part
from stabgap.data.task_stream import Pool as Pool

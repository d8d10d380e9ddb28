# MOVED
from stabgap.evaluation.monitor import Monitor as Monitor

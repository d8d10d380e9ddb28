# MOVED
from stabgap.training.trainer import schedule as schedule

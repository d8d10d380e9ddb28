# MOVED
from stabgap.training.trainer import Pause as Pause
from stabgap.training.trainer import Trainer as Loop

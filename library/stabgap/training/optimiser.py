# MOVED
from stabgap.training.optimizers import Optimizers as Optimisers
from stabgap.training.optimizers import PhaseOptimizer as Optimiser
from stabgap.training.optimizers import train_only as train_only

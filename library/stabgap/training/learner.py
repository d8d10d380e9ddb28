# MOVED
from stabgap.training.step import SELECTED as SELECTED
from stabgap.training.step import Learner as Learner

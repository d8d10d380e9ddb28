# MOVED
from stabgap.evaluation.classifiers.base import Drift as Drift
from stabgap.evaluation.classifiers.base import Fitter as Fitter

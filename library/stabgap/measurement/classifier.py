# MOVED
from stabgap.evaluation.classifiers.base import Classifier as Classifier

# MOVED
from stabgap.evaluation.metrics import COLUMNS as COLUMNS
from stabgap.evaluation.metrics import Counts as Counts
from stabgap.evaluation.metrics import Series as Series

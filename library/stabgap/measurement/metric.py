# MOVED
from stabgap.evaluation.score_metrics import Metric as Metric

# MOVED
from stabgap.evaluation.features import embed as embed

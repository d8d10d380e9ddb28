# MOVED
from stabgap.evaluation.entries import as_stored as as_stored
from stabgap.evaluation.entries import classifier_entries as classifier_entries
from stabgap.evaluation.entries import metric_entries as metric_entries

# MOVED
from stabgap.training.step import may_record_graphs as may_record_graphs
from stabgap.training.step import usual_size as usual_size

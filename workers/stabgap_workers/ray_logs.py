# MOVED
from stabgap_workers.node import drop_old_logs as drop_old_logs

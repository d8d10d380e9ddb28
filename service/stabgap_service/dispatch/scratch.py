# MOVED
from stabgap_workers.node import scratch_folder as scratch_folder

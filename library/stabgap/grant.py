# MOVED
from stabgap.resource_limits import cpus as cpus
from stabgap.resource_limits import gpus as gpus
from stabgap.resource_limits import in_slurm as in_slurm
from stabgap.resource_limits import memory as memory

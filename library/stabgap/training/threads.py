# MOVED
from stabgap.resource_limits import MOST_BESIDE_A_GPU as MOST_BESIDE_A_GPU
from stabgap.resource_limits import beside_a_gpu as beside_a_gpu

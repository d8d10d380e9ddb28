# MOVED
from stabgap.nets.cpu_kernels.convolutions import Sizes as Sizes
from stabgap.nets.cpu_kernels.convolutions import speed_up as speed_up

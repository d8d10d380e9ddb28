# MOVED
from stabgap.nets.cpu_kernels.convolutions import LiveConv as LiveConv
from stabgap.nets.cpu_kernels.convolutions import for_tiny_map as for_tiny_map

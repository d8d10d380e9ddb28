# MOVED
from stabgap.nets.net import Chain as Chain
from stabgap.nets.net import Expanding as Expanding
from stabgap.nets.net import Extractor as Extractor
from stabgap.nets.net import Features as Features
from stabgap.nets.net import Fused as Fused
from stabgap.nets.net import kernels as kernels

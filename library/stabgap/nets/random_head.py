# MOVED
from stabgap.nets.heads import RandomHead as RandomHead

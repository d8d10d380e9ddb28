# MOVED
from stabgap.methods.losses import cross_entropy_within as cross_entropy_within
from stabgap.methods.losses import nca as nca

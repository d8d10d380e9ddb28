# MOVED
from stabgap.nets.adapters.lora import LowRank as LowRank
from stabgap.nets.adapters.lora import dense_weights as dense_weights

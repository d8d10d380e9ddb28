# MOVED
from stabgap.nets.backbones.zoo import AdaptivePool as AdaptivePool
from stabgap.nets.backbones.zoo import pool_by_products as pool_by_products

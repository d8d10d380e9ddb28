# MOVED
from stabgap.data.cache import Arrays as Arrays
from stabgap.data.cache import FeatureCache as FeatureCache

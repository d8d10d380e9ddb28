# MOVED
from stabgap.data.images.augment import Pipeline as Pipeline

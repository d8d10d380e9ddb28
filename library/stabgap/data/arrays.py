# MOVED
from stabgap.data.cache import kept_warm as kept_warm
from stabgap.data.images.decoding import as_pixels as as_pixels

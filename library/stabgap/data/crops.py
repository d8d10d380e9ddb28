# MOVED
from stabgap.data.images.decoding import as_image as as_image

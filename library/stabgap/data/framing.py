# MOVED
from stabgap.data.images.decoding import Framing as Framing

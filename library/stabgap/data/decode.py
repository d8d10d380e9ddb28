# MOVED
from stabgap.data.images.decoding import BLACK as BLACK
from stabgap.data.images.decoding import DIM as DIM
from stabgap.data.images.decoding import MAX_PIXELS as MAX_PIXELS
from stabgap.data.images.decoding import SET_SCALE as SET_SCALE
from stabgap.data.images.decoding import Pixels as Pixels
from stabgap.data.images.decoding import Reading as Reading
from stabgap.data.images.decoding import open_image as open_image
from stabgap.data.images.decoding import white_of as white_of

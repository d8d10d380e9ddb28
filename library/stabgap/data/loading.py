# MOVED
from stabgap.data.images.loading import frame_of as frame_of

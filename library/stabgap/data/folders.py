# MOVED
from stabgap.data.readers.folders import read_folders as read_folders

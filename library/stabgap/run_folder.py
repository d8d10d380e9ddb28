# MOVED
from stabgap.runs.folder import RunFolder as RunFolder
from stabgap.runs.folder import read as read

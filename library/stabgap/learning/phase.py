# MOVED
from stabgap.methods.task import UNNAMED as UNNAMED
from stabgap.methods.task import Batch as Batch
from stabgap.methods.task import Draw as Draw
from stabgap.methods.task import Phase as Phase
from stabgap.methods.task import shuffled as shuffled

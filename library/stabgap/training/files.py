# MOVED
from stabgap.state_dicts import FileHeader as Header
from stabgap.state_dicts import Saved as Saved
from stabgap.state_dicts import Tensors as Tensors
from stabgap.state_dicts import under as under
from stabgap.state_dicts import within as within
from stabgap.training.checkpoint import FORMAT as FORMAT
from stabgap.training.checkpoint import FROZEN as FROZEN
from stabgap.training.checkpoint import DamagedError as DamagedError
from stabgap.training.checkpoint import TensorFiles as Files
from stabgap.training.checkpoint import pack as pack
from stabgap.training.checkpoint import read_file as read_file
from stabgap.training.checkpoint import unpack as unpack

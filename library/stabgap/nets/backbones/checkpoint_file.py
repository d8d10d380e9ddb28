# MOVED
from stabgap.nets.backbones.checkpoints import MAX_TENSORS as MAX_TENSORS
from stabgap.nets.backbones.checkpoints import read_tensors as read_tensors
from stabgap.nets.backbones.checkpoints import weights_file_in as weights_file_in

# MOVED
from stabgap.training.checkpoint import FrozenFile as FrozenFile

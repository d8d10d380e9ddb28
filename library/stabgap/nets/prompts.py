# MOVED
from stabgap.nets.adapters.vit import Prompted as Prompted
from stabgap.nets.adapters.vit import Prompts as Prompts
from stabgap.nets.adapters.vit import similarities as similarities

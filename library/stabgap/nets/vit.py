# MOVED
from stabgap.nets.adapters.vit import USUAL as USUAL
from stabgap.nets.adapters.vit import Steered as Steered
from stabgap.nets.adapters.vit import check_vit as check_vit
from stabgap.nets.adapters.vit import vit_of as vit_of

# MOVED
from stabgap.nets.net import Backbone as Backbone

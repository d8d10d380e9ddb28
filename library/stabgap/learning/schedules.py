# MOVED
from stabgap.methods.task import lr_factor as lr_factor

# MOVED
from stabgap.schedules import lr_factor as lr_factor

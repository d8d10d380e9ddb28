# MOVED
from stabgap.runtime import float32_math as float32_math
from stabgap.runtime import keep_freed_memory as keep_freed_memory
from stabgap.runtime import run_settings as run_settings

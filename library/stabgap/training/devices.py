# MOVED
from stabgap.runtime import default_device as default_device
from stabgap.runtime import default_threads as default_threads
from stabgap.runtime import device_name as device_name
from stabgap.runtime import limit_memory as limit_memory
from stabgap.runtime import precision_on as precision_on
from stabgap.runtime import require_gpu as require_gpu
from stabgap.runtime import usable_devices as usable_devices

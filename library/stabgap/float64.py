# MOVED
from stabgap.runtime import NO_FLOAT64 as LACKING
from stabgap.runtime import as_float64 as of
from stabgap.runtime import float64_device as device_for
from stabgap.runtime import to_float64_device as able

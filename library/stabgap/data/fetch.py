# MOVED
from stabgap.data.sets.published import fetch as fetch

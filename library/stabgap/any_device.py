# MOVED
from stabgap.runtime import random_state as random_state
from stabgap.runtime import seeded as seeded
from stabgap.runtime import sent as sent
from stabgap.runtime import set_random_state as set_random_state

# MOVED
from stabgap.methods.memory import Memory as Memory
from stabgap.methods.memory import quota as quota

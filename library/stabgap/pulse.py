# MOVED
from stabgap.heartbeat import beat as beat
from stabgap.heartbeat import count as count

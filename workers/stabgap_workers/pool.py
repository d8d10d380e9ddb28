# MOVED
from stabgap_workers.actor_pool import ActorPool as Pool
from stabgap_workers.actor_pool import Call as Call
from stabgap_workers.actor_pool import Handle as Handle
from stabgap_workers.actor_pool import SlotLostError as SlotLostError
from stabgap_workers.actor_pool import SlotSilentError as SlotSilentError

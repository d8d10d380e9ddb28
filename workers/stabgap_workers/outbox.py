# MOVED
from stabgap_workers.actor import NumberedEvent as Numbered
from stabgap_workers.actor import Outbox as Outbox

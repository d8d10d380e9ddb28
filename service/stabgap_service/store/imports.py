# MOVED
from stabgap_service.importing import ImportOutcome as ImportOutcome
from stabgap_service.importing import weights_ever_stored as weights_ever_stored

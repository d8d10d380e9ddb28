# MOVED
from stabgap_service.db.database import describe_fault as describe_fault
from stabgap_service.db.database import is_lasting as is_lasting
from stabgap_service.db.database import is_outage as is_outage

# MOVED
from stabgap_service.db.schema import backup as backup

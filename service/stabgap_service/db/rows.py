# MOVED
from stabgap_service.db.database import insert_rows as insert_rows
from stabgap_service.db.database import rows_of as rows_of

# MOVED
from stabgap.local_server import SQLITE_FILE as SQLITE_FILE
from stabgap.local_server import home_folder as home_folder
from stabgap.local_server import recorded_url as recorded_url

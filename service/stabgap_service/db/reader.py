# MOVED
from stabgap_service.db.query import create_reader as create_reader
from stabgap_service.db.query import reader_url as reader_url

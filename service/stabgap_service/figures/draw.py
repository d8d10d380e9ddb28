# MOVED
from stabgap_service.results.figures.draw import KINDS as KINDS

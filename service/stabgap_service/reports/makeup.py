# MOVED
from stabgap_service.results.makeup import Makeup as Makeup
from stabgap_service.results.makeup import makeup_of as makeup_of

# MOVED
from stabgap_service.results.measures import MEASURES as KNOWN  # noqa: F401

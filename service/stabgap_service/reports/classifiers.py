# MOVED
from stabgap_service.results.classifiers import entries as entries
from stabgap_service.results.classifiers import shown_names as shown_names

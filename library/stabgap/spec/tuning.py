# MOVED
from stabgap.spec.expand import _DRAWS_FOR_EACH as _DRAWS_FOR_EACH
from stabgap.spec.expand import Tuning as Tuning
from stabgap.spec.expand import _Ends as _Ends
from stabgap.spec.expand import _Range as _Range
from stabgap.spec.expand import check_range as check_range
from stabgap.spec.expand import drawn as drawn
from stabgap.spec.expand import _values as _values

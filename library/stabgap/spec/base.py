# MOVED
from stabgap.spec.schema import Section as Section
from stabgap.spec.schema import _spellings as _spellings
from stabgap.spec.schema import _holds_bool as _holds_bool
from stabgap.spec.schema import _word as _word
from stabgap.spec.schema import S as S
from stabgap.spec.schema import build as build

# MOVED
from stabgap_api.cli.common import ExperimentArgument as Experiment
from stabgap_api.cli.common import RunOption as Run
from stabgap_api.cli.common import SpecArgument as Spec
from stabgap_api.cli.common import SetOption as Overrides
from stabgap_api.cli.common import CodeOption as Code
from stabgap_api.cli.common import KeyOption as Key
from stabgap_api.cli.common import AsJson as AsJson
from stabgap_api.cli.common import connected as connected
from stabgap_api.cli.common import service_is_up as service_is_up
from stabgap_api.cli.common import route as route
from stabgap_api.cli.common import get as get
from stabgap_api.cli.common import read_spec as read_spec

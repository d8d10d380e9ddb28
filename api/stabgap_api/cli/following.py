# MOVED
from stabgap_api.cli.progress import conclude as conclude
from stabgap_api.cli.progress import follow as follow
from stabgap_api.cli.progress import how_to_follow as how_to_follow
from stabgap_api.cli.progress import runs_of as runs_of

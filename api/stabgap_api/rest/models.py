# MOVED
from stabgap_api.rest.responses import ExperimentWithRuns as Experiment
from stabgap_api.rest.responses import SqlAnswer as Answer
from stabgap_api.rest.responses import PostedSpec as Spec
from stabgap_api.rest.responses import CatalogEntry as Component
from stabgap_api.rest.responses import RecipeEntry as Recipe
from stabgap_api.rest.responses import Capacity as Resources
from stabgap_api.rest.responses import VegaLiteSpec as Figure
from stabgap_api.rest.responses import NodeCapacity as Node
from stabgap_api.rest.responses import Page as Page
from stabgap_api.rest.responses import Submitted as Submitted
from stabgap_api.rest.responses import CheckedRun as PlannedRun
from stabgap_api.rest.responses import DryRun as DryRun
from stabgap_api.rest.responses import Artifacts as Artifacts
from stabgap_api.rest.responses import Catalog as Catalog
from stabgap_api.rest.responses import Cluster as Cluster

# MOVED
# ruff: noqa: F401, I001
from stabgap_service.store.schemas import Artifact as Artifact
from stabgap_service.store.schemas import ClassMetrics as ClassMetrics
from stabgap_service.store.schemas import ExperimentName as ExperimentName
from stabgap_service.store.schemas import Latest as Latest
from stabgap_service.store.schemas import ListedExperiment as ListedExperiment
from stabgap_service.store.schemas import ListedRun as ListedRun
from stabgap_service.store.schemas import LogLine as LogLine
from stabgap_service.store.schemas import Metrics as Metrics
from stabgap_service.store.schemas import PostedExperiment as PostedExperiment
from stabgap_service.store.schemas import Result as Result
from stabgap_service.store.schemas import Scalar as Scalar
from stabgap_service.store.schemas import StoredEvent as StoredEvent
from stabgap_service.store.schemas import StoredRun as StoredRun
from stabgap_service.store.schemas import TaskEnd as TaskEnd
from stabgap_service.store.schemas import AnalysisRow as Analysis
from stabgap_service.store.schemas import AttemptRow as Attempt
from stabgap_service.store.schemas import StatusCounts as Counts
from stabgap_service.store.schemas import ExperimentDetails as Experiment
from stabgap_service.store.schemas import RunDetails as Run
from stabgap_service.store.schemas import Tally as Standing

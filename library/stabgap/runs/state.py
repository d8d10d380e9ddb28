"""The rules of a run's history, which run folders and the database both follow.

`RunState.apply` is a pure function from a state and an event to the next state. A store calls it,
and then deletes the files and rows that no longer count.
"""

from dataclasses import dataclass, replace
from typing import Literal, Self, cast

from stabgap.runs.events import ArtifactData, ArtifactKind, Event, RollbackData

RunEnding = Literal["incomplete", "succeeded", "failed", "halved"]
CHECKPOINTS_KEPT = 2
"""The older one is there in case the newer is damaged."""


class UnknownCheckpointError(ValueError):
    """An attempt says that it loaded a checkpoint which the run does not have."""


@dataclass(frozen=True)
class RunState:
    """Where a run stands after some of its events."""

    keep_weights: str = "all"
    """The spec's setting of that name."""
    files: tuple[ArtifactData, ...] = ()
    """The checkpoints and weights that count, oldest first."""
    trained: bool = False
    """Whether the present attempt has only the spec's analyses left."""
    status: RunEnding = "incomplete"
    """What the run is if no event follows."""

    def apply(self, event: Event) -> Self:
        """Return the state after the event."""
        match event.kind:
            case "started":
                files = self._files_until(event.data["checkpoint"])
                return replace(self, files=files, trained=False, status="incomplete")
            case "artifact":
                return self._with_file(cast(ArtifactData, event.data))
            case "trained":
                return replace(self, trained=True)
            case "finished":
                return replace(self.pruned(self.keep_weights), status="succeeded")
            case "failed":
                # An analysis fails alone. All the files stay, so that it can be tried again.
                return replace(self, status="succeeded" if self.trained else "failed")
            case "halved":
                return replace(self, status="halved")
        return self

    def pruned(self, keep: str) -> Self:
        """Drop the checkpoints, and keep "all", the "last" or "none" of the weights."""
        weights = self._of_kind("weights")
        if keep == "none" or not weights:
            return replace(self, files=())
        if keep == "last":
            weights = [max(weights, key=lambda file: file["task"])]
        return replace(self, files=(*self._of_kind("frozen"), *weights))

    @property
    def checkpoints(self) -> list[str]:
        """The paths to resume from, newest first."""
        return [file["path"] for file in reversed(self._of_kind("checkpoint"))]

    @property
    def weights(self) -> dict[int, str]:
        """The path of each task's weights."""
        return {file["task"]: file["path"] for file in self._of_kind("weights")}

    @property
    def weights_files(self) -> tuple[ArtifactData, ...]:
        """Each task's weights, after the file of frozen weights that they need, if any."""
        return self.pruned("all").files

    @property
    def resume_point(self) -> RollbackData:
        """The moment of the newest checkpoint. After `started`, later rows no longer count."""
        checkpoints = self._of_kind("checkpoint")
        if not checkpoints:
            return RollbackData(task=0, epoch=0, task_end=True)
        newest = checkpoints[-1]
        point = RollbackData(
            task=newest["task"], epoch=newest["epoch"], task_end=newest["task_end"]
        )
        if newest.get("step") is not None:
            point["step"] = newest["step"]
        return point

    def _of_kind(self, kind: ArtifactKind) -> list[ArtifactData]:
        return [file for file in self.files if file["kind"] == kind]

    def _files_until(self, checkpoint: str | None) -> tuple[ArtifactData, ...]:
        """Drop the files that were written after the checkpoint which an attempt loaded."""
        if not checkpoint:
            return ()
        if checkpoint not in self.checkpoints:
            raise UnknownCheckpointError(f"{checkpoint} is not one of the last two checkpoints")
        paths = [file["path"] for file in self.files]
        return self.files[: paths.index(checkpoint) + 1]

    def _with_file(self, new: ArtifactData) -> Self:
        expired = self.checkpoints[CHECKPOINTS_KEPT - 1 :] if new["kind"] == "checkpoint" else []
        kept = [file for file in self.files if file["path"] not in expired]
        return replace(self, files=(*kept, new))

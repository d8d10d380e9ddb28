"""stabgap's measurements for Lightning's Trainer. Only `MonitorCallback` is public."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from stabgap.errors import DataError
from stabgap.integrations.extras import require_extra
from stabgap.integrations.trainers import TrainerMonitor

require_extra(__name__, "lightning", "lightning")

from lightning.pytorch import Callback  # noqa: E402

__all__ = ["MonitorCallback"]

_KEY = "stabgap"


class MonitorCallback(TrainerMonitor, Callback):  # type: ignore[misc]
    """Measures a LightningModule, and writes a run folder for `stabgap import`.

    Each call of `fit()` is a task. The module's `forward` must give the logits, unless there is a
    `score`. The arguments are those of `TrainerMonitor`.
    """

    _loaded: Mapping[str, Any] | None = None
    """The state in the checkpoint that this `fit` was given, until it is taken up."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        saved, self._loaded = self._loaded, None
        self._start(
            module,
            partial(_loader, trainer.train_dataloader),
            updates=trainer.global_step,
            processes=trainer.world_size,
            saved=saved,
        )

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        with trainer.precision_plugin.forward_context():
            self._before_update(trainer.global_step)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        with trainer.precision_plugin.forward_context():
            self._after_update(trainer.global_step)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if not (trainer.should_stop or _has_trained(trainer)):
            with trainer.precision_plugin.forward_context():
                self._after_epoch()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        with trainer.precision_plugin.forward_context():
            self._end()

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        # Lightning calls none of the hooks above for a checkpoint that has nothing left to train.
        if self._loaded and not self._loaded["progress"]["ended"]:
            self.on_train_start(trainer, module)
            self.on_train_end(trainer, module)

    def on_exception(self, trainer: Any, module: Any, error: BaseException) -> None:
        if not self._progress.ended:
            self.__exit__(type(error), error, error.__traceback__)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[_KEY] = self._saved(trained=_has_trained(trainer))

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        # Between two tasks, a checkpoint only gives the next one its starting weights.
        between_tasks = self._monitor is not None and self._progress.ended
        if trainer.state.fn == "fit" and not between_tasks:
            self._loaded = checkpoint.get(_KEY)


def _has_trained(trainer: Any) -> bool:
    """Return whether the trainer has made its last update."""
    if 0 <= trainer.max_steps <= trainer.global_step:
        return True
    return bool(trainer.is_last_batch and 0 <= trainer.max_epochs <= trainer.current_epoch + 1)


def _loader(training: Any, dataset: Any) -> DataLoader[Any]:
    if not isinstance(training, DataLoader) or training.batch_size is None:
        raise DataError(
            "the training loader has no plain batch size for the held-out data sets to copy; "
            "give them as DataLoaders."
        )
    return DataLoader(dataset, training.batch_size, collate_fn=training.collate_fn)

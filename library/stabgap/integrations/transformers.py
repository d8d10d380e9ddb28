"""stabgap's measurements for transformers' Trainer. Only `MonitorCallback` is public."""

from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from stabgap.atomic import replacing
from stabgap.errors import StabgapError
from stabgap.integrations.extras import require_extra
from stabgap.integrations.trainers import TrainerMonitor

require_extra(__name__, "hf", "transformers", "accelerate")

from transformers import TrainerCallback  # noqa: E402
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR  # noqa: E402

__all__ = ["MonitorCallback"]


class MonitorCallback(TrainerMonitor, TrainerCallback):  # type: ignore[misc]
    """Measures a Trainer's model, and writes a run folder for `stabgap import`.

    Each call of `train()` is a task. Held-out data sets are read with the Trainer's collator and
    its batch size for evaluation. The arguments are those of `TrainerMonitor`.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        saved = None
        if state.global_step:  # a Trainer counts from 0 unless it has loaded a checkpoint
            if not (file := _state_file(args, state)).is_file():
                raise StabgapError(
                    f"the Trainer resumes at step {state.global_step}, but there is no {file}; "
                    "keep the output_dir of the checkpoint, which this callback must have seen."
                )
            saved = torch.load(file, map_location="cpu", weights_only=True)
        self._start(
            parts["model"],
            partial(_loader, args, parts["train_dataloader"]),
            updates=state.global_step,
            processes=args.world_size,
            saved=saved,
        )
        # A checkpoint of an epoch's last update is written before that epoch is evaluated.
        if saved and state.epoch % 1 == 0:
            self._after_epoch()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._before_update(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._after_update(state.global_step)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not control.should_training_stop:
            self._after_epoch()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        file = _state_file(args, state)
        if file.parent.is_dir():  # `save_total_limit` may have removed it already
            with replacing(file) as draft:
                torch.save(self._saved(trained=state.global_step >= state.max_steps), draft)


def _state_file(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}", "stabgap.pt")


def _loader(args: Any, training: Any, dataset: Any) -> DataLoader[Any]:
    # The Trainer takes unused columns out of a Hugging Face data set, and leaves those of any
    # other to its collator.
    used = getattr(training.dataset, "column_names", None)
    if args.remove_unused_columns and used and getattr(dataset, "column_names", None):
        dataset = dataset.select_columns([name for name in dataset.column_names if name in used])
    collator = _unseeded(training.collate_fn)
    return DataLoader(dataset, args.per_device_eval_batch_size, collate_fn=collator)


def _unseeded(collator: Any) -> Any:
    """Return a collator that draws its masks from the global generator, and not from training's."""
    collator = copy(collator)
    if hasattr(collator, "data_collator"):  # the Trainer's wrapper, which drops unused columns
        collator.data_collator = _unseeded(collator.data_collator)
    if hasattr(collator, "seed") and hasattr(collator, "generator"):
        collator.seed = collator.generator = None
    return collator

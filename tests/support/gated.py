"""A plug-in that holds a run at a chosen step, so that a fault lands exactly there."""

import os
import time
from pathlib import Path

import stabgap
from stabgap import heartbeat


@stabgap.register("gated")
class Gated(stabgap.Method):
    """Fine-tuning that waits, in one task, for as long as a file exists."""

    class Config(stabgap.Method.Config):
        gate: str = ""
        in_task: int = 2
        after_steps: int = 5
        then: str = "wait"

    steps = 0

    def after_step(self, batch, out):
        config, gate = self.config, Path(self.config.gate)
        self.steps += self.task.number == config.in_task
        if self.steps != config.after_steps or not gate.is_file():
            return
        draft = gate.with_suffix(f".{os.getpid()}")
        draft.write_text(str(os.getpid()))
        draft.replace(gate.with_suffix(".pid"))
        if config.then == "raise":
            raise ValueError("the gate is shut")
        if config.then == "exit":
            os._exit(1)
        while gate.exists():
            if config.then == "wait":  # and "hang" shows no sign of work
                heartbeat.beat()
            time.sleep(0.05)

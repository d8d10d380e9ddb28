"""A plug-in whose runs say which GPU they were given, and fail on a broken one."""

import os
import sys

import stabgap


@stabgap.register("on_a_gpu")
class OnAGpu(stabgap.Method):
    def after_step(self, batch, out):
        print(f"It sees the GPUs {os.environ['CUDA_VISIBLE_DEVICES']!r}")
        simulation = sys.modules["sitecustomize"]
        if simulation.is_broken():
            simulation.fail()

"""Each method's loss curve on a tiny run. As a script, it stores them."""

import json
import os

import torch

from support.tiny_runs import METHODS, REFERENCE, Run, history, rows

FILE = REFERENCE / "losses.json"
MEMORIES = {
    **{method: {"memory.per_class": 20} for method in ("lwf", "ewc", "si", "mas")},
    **{method: {"memory.total": 500} for method in ("er", "er_ace", "mir", "derpp")},
}
"""Those that the stored curves were made with, where they are not the method's default."""


def curve(method):
    run = Run(method, MEMORIES[method]).through(3) if method in MEMORIES else history(method)[0]
    by_term = {}
    for row in rows(run.events, "losses"):
        by_term.setdefault(row["term"], []).append(round(row["value"], 5))
    return by_term


if __name__ == "__main__":
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # no bf16, as in tests/conftest.py
    torch.set_num_threads(1)
    lines = [f"{json.dumps(method)}: {json.dumps(curve(method))}" for method in METHODS]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")

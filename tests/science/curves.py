"""Each method's loss curve on a tiny run. As a script, it stores them."""

import json

import torch

from science.runs import METHODS, REFERENCE, history, rows

FILE = REFERENCE / "losses.json"


def curve(method):
    by_term = {}
    for row in rows(history(method)[0].events, "losses"):
        by_term.setdefault(row["term"], []).append(round(row["value"], 5))
    return by_term


if __name__ == "__main__":
    torch.set_num_threads(1)
    lines = [f"{json.dumps(method)}: {json.dumps(curve(method))}" for method in METHODS]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")

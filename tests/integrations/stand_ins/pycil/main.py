"""A stand-in with the interface of PyCIL and PILOT. It needs only torch and NumPy."""

import argparse
import hashlib
import json
import logging
import sys
from pathlib import Path

import numpy as np
import torch
from utils import factory
from utils.data_manager import DataManager


def train(settings):
    torch.manual_seed(1)
    data_manager = DataManager(settings)
    learner = factory.get_model(settings["model_name"], settings)
    for _ in range(data_manager.nb_tasks):
        learner.incremental_train(data_manager)
        accuracy, _ = learner.eval_task()
        learner.after_task()
        logging.info("top1 %s", accuracy["top1"])
    state = [*learner._network.state_dict().values(), torch.get_rng_state()]
    content = b"".join(tensor.numpy().tobytes() for tensor in state)
    print("state", hashlib.sha256(content).hexdigest(), np.random.rand())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--config", default="exps/replay.json")
    parser.add_argument("--seed", type=int, nargs="+")
    parser.add_argument("--lr", type=float)
    parser.add_argument("--method", nargs="+", help="Train each of these in turn.")
    parser.add_argument("--wait-for", help="Wait in task 2 until this file exists.")
    given = vars(parser.parse_args())
    settings = json.loads(Path(given.pop("config")).read_text())
    methods = given.pop("method") or [settings["model_name"]]
    settings.update({key: value for key, value in given.items() if value is not None})
    logging.basicConfig(level=logging.INFO, format="%(message)s", stream=sys.stdout)
    for method in methods:
        for seed in settings["seed"]:
            print("run", method, seed)
            train({**settings, "model_name": method, "seed": seed})

"""A stand-in with the interface of Mammoth. It needs only torch and NumPy."""

import argparse
import copy
import hashlib
import uuid

import torch
from utils import models
from utils.datasets import Sequence
from utils.training import train

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", nargs="+", default=["er"], help="Train each of these in turn.")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--n_epochs", type=int, default=2)
    given = parser.parse_args()
    for name in given.model:
        args = copy.copy(given)
        args.model, args.conf_jobnum = name, str(uuid.uuid4())
        print("run", name, args.seed)
        torch.manual_seed(args.seed or 0)
        dataset = Sequence("domain-il" if name == "domains" else "class-il")
        model = getattr(models, name.title())(args, dataset)
        train(model, dataset, args)
        state = [*model.state_dict().values(), torch.get_rng_state()]
        print("state", hashlib.sha256(b"".join(t.numpy().tobytes() for t in state)).hexdigest())

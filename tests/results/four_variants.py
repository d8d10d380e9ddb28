"""A trained sweep of four variants that has data for every kind of figure."""

from functools import cache

from support.runs import tiny

SPEC = tiny(
    "scenario.tasks=5",
    "training.epochs=2",
    "training.batch_size=16",
    "training.checkpoint_seconds=60",
    name="four variants",
    sweep={"memory.per_class": [1, 5, 10, 20]},
    evaluation={
        "classifiers": ["head", "nmc", "nmc_oracle", {"name": "nmc", "layer": 1, "label": "early"}],
        "metrics": ["ece"],
        "explain": True,
    },
    analysis=["probe", "cka", "tsne"],
    analysis_options={"tsne_images": 5},
)


@cache
def four_variants(site):
    experiment = site.finish(SPEC)
    assert experiment["status"] == "succeeded", [run["reason"] for run in experiment["runs"]]
    return experiment["id"]

"""A run of a user's own loop has no whole spec, losses, weights or costs."""

import numpy as np

import stabgap
from results.shown import column, points
from stabgap_service.results.figures.draw import KINDS


def test_it_is_reported_drawn_and_shown(sqlite_service, tmp_path):
    service, labels = sqlite_service, np.repeat([0, 1, 2, 3], 5)
    clear = np.eye(4)[labels] + 0.01
    classifiers = [{"name": "nmc", "layer": 1, "label": "shallow"}, "nmc", "knn"]
    with stabgap.Monitor(tmp_path / "run", name="own-loop", classifiers=classifiers) as monitor:
        for task in (1, 2):
            monitor.begin_task([2 * task - 2, 2 * task - 1])
            seen = labels < 2 * task
            # In task 2, layer 1 takes every test image of class 0 for one of class 3.
            blurred = np.eye(4)[np.where((labels == 0) & (task == 2), 3, labels)] + 0.01
            monitor.observe(
                step=task,
                task_end=True,
                test=({1: blurred[seen], None: clear[seen]}, labels[seen]),
                available=({1: clear[seen], None: clear[seen]}, labels[seen]),
            )
    assert service.cli("import", tmp_path / "run").returncode == 0
    (run,) = service.rows("SELECT id, experiment_id FROM runs ORDER BY id DESC LIMIT 1")

    found = service.http.get(f"/v1/experiments/{run['experiment_id']}/report").json()
    figures = {
        kind: service.http.get(f"/v1/figures/{kind}?run={run['id']}").json() for kind in KINDS
    }
    shown = service.cli("show", "--run", run["id"]).stdout

    assert column(found["tables"][0], "classifier") == ["shallow", "NMC", "knn"]
    assert points(figures["layers"], "depth", "mean") == [("1", 50), ("final", 0)]
    drawn = [kind for kind, figure in figures.items() if figure["datasets"]["rows"]]
    assert drawn == ["accuracy", "average", "seen", "matrix", "gap", "layers", "ltb", "confusion"]
    assert "ACC shallow / NMC" in shown
    assert ["shallow", "75.0", "50.0", "50.0", "50.0"] in map(str.split, shown.splitlines())

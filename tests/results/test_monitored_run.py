"""A run of a user's own loop has no whole spec, losses, weights or costs."""

import numpy as np

import stabgap
from results.shown import column, drawn, points, report, texts
from run_folders.commands import Site
from stabgap_service.results.figures.kinds import KINDS, offer
from stabgap_service.results.figures.subject import choose


def test_a_loop_that_gives_only_scores_is_not_said_to_have_accuracy(tmp_path):
    curves = [[[0.5], [0.9]], [[0.4, 0.5], [0.7, 0.8]]]
    with stabgap.Monitor(tmp_path / "run") as monitor:
        for task, curve in enumerate(curves):
            monitor.begin_task()
            for n, scores in enumerate(curve, 1):
                monitor.observe_scores(step=20 * task + 10 * n, scores=scores, task_end=n == 2)
    with Site(tmp_path / "home") as site:
        site.imported(tmp_path / "run")
        with site.database.read() as conn:
            found, offered = report(conn, 1), offer(choose(conn, [1], None, []))["figures"]
            kinds = [figure["kind"] for figure in offered if not figure["needs"]]
            labels = [text for kind in kinds for text in texts(drawn(conn, kind, 1)) if text]

    assert found["verdict"].split("\n") == [
        "At a task switch, the score on old tasks falls from 90.0% to 40.0%, and is 70.0% when the "
        "new task ends. That is 1 switch and 1 seed. It was evaluated about every 10 updates, so a "
        "deeper fall may have been missed.",
        "The fall is not explained, since that takes features for the oracle NMC.",
    ]
    assert column(found["tables"][0], "ACC") == ["75.0"]
    assert "Score on task 1 (%)" in labels
    assert [text for text in labels if "acc" in text.lower()] == []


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
    kinds = [kind for kind, figure in figures.items() if figure["datasets"]["rows"]]
    assert kinds == ["accuracy", "average", "seen", "matrix", "gap", "layers", "ltb", "confusion"]
    assert "succeeded shallow 75.0" in " ".join(shown.split())
    assert ["shallow", "75.0", "50.0", "50.0", "50.0", "50.0"] in map(str.split, shown.splitlines())

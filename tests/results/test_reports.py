import csv
import io
import json
import shutil
import subprocess

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from scipy import stats
from sqlalchemy import insert

from results.shown import column, report, table
from results.written import HOSTILE, NOW, add_experiment, add_run, add_task_end
from stabgap.errors import SpecError
from stabgap_api.cli import output
from stabgap_service import tables
from stabgap_service.errors import NotFoundError
from stabgap_service.results import render
from stabgap_service.results.latex import latex
from stabgap_service.results.measures import paired, spread


def with_accuracies(conn, experiment, accuracies, **run):
    for seed, acc in accuracies.items():
        add_run(conn, experiment, {"head": {"acc": acc}}, seed=seed, **run)


def test_the_spread_is_the_sample_deviation_of_the_values_that_exist():
    assert spread([0.2, None, 0.4, 0.9]) == pytest.approx({"mean": 0.5, "std": 0.13**0.5, "n": 3})
    assert spread([0.2]) == {"mean": 0.2, "std": None, "n": 1}
    assert spread([None]) == {"mean": None, "std": None, "n": 0}


def test_a_paired_interval_matches_one_worked_by_hand():
    # Differences 1, 2, 3: mean 2, deviation 1, and t(0.975, 2) = 4.3027 from a table.
    found = paired({0: 11, 1: 22, 2: 33, 3: 5, 4: None}, {2: 30, 1: 20, 0: 10, 4: 1, 9: 0})
    reach = 4.3027 / 3**0.5
    assert found == pytest.approx(
        {"mean": 2, "low": 2 - reach, "high": 2 + reach, "n": 3, "p": 0.0742, "p_holm": 0.0742},
        abs=1e-4,
    )


def test_a_real_report_agrees_with_pandas_scipy_and_the_summary_view(service, study):
    found = service.http.get(f"/v1/experiments/{study['id']}/report").json()
    query = """SELECT r.variant, r.seed, m.* FROM metrics m JOIN runs r ON r.id = m.run_id
               WHERE r.experiment_id = :id AND m.cadence = 'epoch' AND m.task_end"""
    ends = pd.DataFrame(service.rows(query, id=study["id"]))
    ends = ends.set_index(["variant", "classifier"]).sort_index()
    finals = ends[ends.task == 3].sort_values("seed").sort_index(kind="stable")
    views = service.rows("SELECT * FROM summary WHERE experiment_id = :id", id=study["id"])
    views = {(row["variant"], row["classifier"]): row for row in views}

    assert len(found["summary"]) == 6
    for row in found["summary"]:
        key = (row["variant"], row["classifier"])
        expected = {m: finals.loc[key][m] for m in ("acc", "wc_acc_in_task", "min_acc", "ltb")}
        expected["avg_inc_acc"] = ends.loc[key].groupby("seed").acc_pooled.mean()
        for measure, values in expected.items():
            for source in (row, views[key]):
                assert source["n"] == 3
                assert source[f"{measure}_mean"] == pytest.approx(values.mean())
                assert source[f"{measure}_std"] == pytest.approx(values.std(), abs=1e-7)
    assert [row["first"] for row in found["differences"]] == ["replay", "cosine"]
    for row in found["differences"]:
        nmc, head = (finals.loc[row["first"], name].acc for name in ("nmc", "head"))
        interval = stats.ttest_rel(nmc, head).confidence_interval(0.95)
        assert (row["acc"]["low"], row["acc"]["high"]) == pytest.approx(tuple(interval))


def test_the_table_has_the_papers_layout_and_says_which_minimum(conn):
    experiment = add_experiment(conn)
    values = {"min_acc": 0.1, "wc_acc": 0.2, "min_acc_in_task": 0.3, "wc_acc_in_task": 0.4}
    add_run(conn, experiment, {"head": values | {"ltb": 0.25}, "nmc": values})

    in_task, whole = report(conn, experiment), report(conn, experiment, minima="whole_run")

    paper = table(in_task, "final")
    assert "Łapacz et al." in paper["title"]
    assert paper["header"] == ["classifier", "WC-ACC", "min-ACC", "SG", "ACC", "LTB", "n"]
    assert paper["rows"] == [
        ["head", "40.0", "30.0", "50.0", "50.0", "25.0", "1"],
        ["NMC", "40.0", "30.0", "50.0", "50.0", "–", "1"],
    ]
    assert "the last task's training" in in_task["notes"][0]
    assert table(whole, "final-whole-run")["rows"][0][1:3] == ["20.0", "10.0"]
    assert "since each task was learned" in whole["notes"][0]


def test_seeds_that_did_not_succeed_are_counted_but_not_averaged(conn):
    experiment = add_experiment(conn)
    with_accuracies(conn, experiment, {0: 0.2, 1: 0.4}, variant="a")
    for seed, status in enumerate(("failed", "cancelled", "queued"), 2):
        with_accuracies(conn, experiment, {seed: 1.0}, variant="a", status=status)
    add_run(conn, experiment, variant="b", status="failed")

    shown = report(conn, experiment)["tables"][0]

    assert column(shown, "ACC") == ["30.0 ± 14.1", "–"]
    assert column(shown, "n") == ["2 (1 failed, 1 cancelled, 1 unfinished)", "0 (1 failed)"]


def test_a_report_with_no_succeeded_run_says_so_in_every_format(conn):
    experiment = add_experiment(conn)
    add_run(conn, experiment, status="queued")
    found = report(conn, experiment)
    assert found["verdict"] is None
    assert "No run has succeeded." in render.markdown(found)
    assert "No run has succeeded." in latex(found)
    assert next(csv.DictReader(io.StringIO(render.summary_csv(found))))["unfinished"] == "1"


def test_a_gap_that_leaves_out_tasks_is_flagged_and_kept_from_the_heads_share(conn):
    experiment = add_experiment(conn)
    oracle = {"nmc_oracle": {"sg": 0.001}}
    add_run(conn, experiment, {"head": {"sg": 0.002}} | oracle, seed=0)
    add_run(conn, experiment, {"head": {"sg": None, "sg_tasks": 0}} | oracle, seed=1)

    found = report(conn, experiment)

    assert column(table(found, "final"), "SG")[0] == "0.2 (n=1)"
    assert found["warnings"][0].startswith("SG is erratic for head, since")
    assert found["summary"][0]["head_share"] is None  # the one whole SG is under 1%


def test_a_run_that_resumed_with_other_plugin_code_is_flagged(conn):
    experiment = add_experiment(conn)
    run = add_run(conn, experiment, {"head": {}}, plugins={"method mine": "a"})
    again = {"run_id": run, "number": 2, "started_at": NOW, "plugins": {"method mine": "b"}}
    conn.execute(insert(tables.attempts), again)
    assert report(conn, experiment)["warnings"] == [
        "the method mine changed between attempts of the runs."
    ]


def test_pooled_accuracy_is_shown_only_for_unequal_tasks(conn):
    def headers(**sizes):
        experiment = add_experiment(conn)
        add_run(conn, experiment, {"head": {}}, **sizes)
        return report(conn, experiment)["tables"][0]["header"]

    assert "pooled ACC" not in headers(classes=(2, 2), images=(70, 74))
    assert "pooled ACC" in headers(classes=(5, 4), images=(70, 70))
    assert "pooled ACC" in headers(classes=(2, 2), images=(70, 700))


def test_the_change_in_probe_accuracy_is_shown_when_present(conn):
    experiment = add_experiment(conn)
    run = add_run(conn, experiment, {"head": {}, "nmc": {}})
    for task, eval_task, acc in [(1, 0, 0.6), (2, 0, 0.55), (2, 1, 0.9)]:
        row = {"run_id": run, "task": task, "eval_task": eval_task, "acc": acc}
        conn.execute(insert(tables.probes), row)
    shown = report(conn, experiment)["tables"][0]
    assert (column(shown, "M′ first"), column(shown, "ΔM′")) == (["60.0", ""], ["-5.0", ""])


def test_several_experiments_are_labelled_and_their_splits_told_apart(conn):
    first, second = add_experiment(conn, "same"), add_experiment(conn, "same")
    add_run(conn, first, {"head": {}})
    add_run(conn, second, {"head": {}}, variant="lwf", split="validation")

    shown = report(conn, second, first, second)["tables"][0]

    assert column(shown, "variant") == [f"same #{second} / lwf", f"same #{first}"]
    assert column(shown, "split") == ["validation", "test"]
    assert "on the validation split" in report(conn, second)["tables"][0]["title"]
    with pytest.raises(NotFoundError, match="no experiment 999"):
        report(conn, first, 999)


def test_two_variants_are_paired_over_the_seeds_that_both_have(conn):
    experiment = add_experiment(conn)
    with_accuracies(conn, experiment, {0: 0.11, 1: 0.22, 2: 0.33, 3: 0.99}, variant="new")
    with_accuracies(conn, experiment, {2: 0.3, 1: 0.2, 0: 0.1}, variant="old")
    with_accuracies(conn, experiment, {7: 0.5}, variant="apart")

    shown = report(conn, experiment, compare=["new", "old"])["tables"][-1]
    unpaired = report(conn, experiment, compare=["new", "apart"])["tables"][-1]

    assert shown["title"].startswith("Differences from old,")
    assert (column(shown, "ACC"), column(shown, "n")) == (["+2.0 [-0.5, 4.5]"], ["3"])
    assert (column(unpaired, "ACC"), column(unpaired, "n")) == (["–"], ["0"])
    for names, words in [(["new", "odl"], "did you mean old"), (["new"], "exactly two")]:
        with pytest.raises(SpecError, match=words):
            report(conn, experiment, compare=names)


@pytest.fixture
def hostile(conn):
    experiment = add_experiment(conn, HOSTILE + "\x1b[2J")
    for variant in (HOSTILE, "plain"):
        for seed in (0, 1):
            final = {"head": {"acc": seed}, "nmc_oracle": {"sg": 0.1}, HOSTILE: {"sg": -2.0}}
            run = add_run(conn, experiment, final, variant=variant, seed=seed)
            add_task_end(conn, run, [0.01], HOSTILE)
    return report(conn, experiment, compare=[HOSTILE, "plain"])


def test_users_text_stays_text_in_markdown(hostile):
    tokens = MarkdownIt().enable("table").parse(render.markdown(hostile))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert HOSTILE in [child.content for child in inline]


def test_users_text_is_no_formula_in_csv(hostile):
    rows = list(csv.DictReader(io.StringIO(render.summary_csv(hostile))))
    assert (rows[1]["variant"], rows[1]["acc_mean"]) == (f"'{HOSTILE}", "0.5")
    assert [row["classifier"] for row in rows[:3]] == [f"'{HOSTILE}", "head", "nmc_oracle"]
    assert render.as_csv(["n"], [[-1.5], ["-1.5"], ["\t=1"]]).split() == [
        "n",
        "-1.5",
        "'-1.5",
        "'",
        "=1",
    ]


def test_users_text_is_no_markup_or_control_code_in_the_terminal(hostile, capsys):
    output.print_report(hostile)
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert f"{HOSTILE}\\x1b[2J (experiment" in printed
    assert f"\n{HOSTILE}  {HOSTILE}  " in printed


def test_users_text_is_no_command_in_latex(hostile):
    source = latex(hostile)
    assert r"\input" not in source
    assert r"\textbackslash{}input\{x\} \& 100\% \$a\_b\$" in source
    assert r"$-$200.0 $\pm$ 0.0" in source
    assert source.isascii()


def test_latex_compiles(hostile, need, tmp_path):
    need(shutil.which("pdflatex"), "pdflatex")
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{latex(hostile)}\\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout.decode(errors="replace")


def test_the_command_writes_every_format(sqlite_service, sqlite_study, sqlite_swept, tmp_path):
    ids = (sqlite_study["id"], sqlite_swept["id"])
    for ending in ("md", "tex", "csv", "json"):
        done = sqlite_service.cli("report", *ids, "-o", tmp_path / f"table.{ending}")
        assert done.returncode == 0, done.stderr
    found = json.loads((tmp_path / "table.json").read_text())
    cell = column(found["tables"][0], "ACC")[-1]

    assert len(pd.read_csv(tmp_path / "table.csv")) == len(found["summary"]) == 12
    assert f"| {cell} |" in (tmp_path / "table.md").read_text()
    assert cell.replace("±", r"$\pm$") in (tmp_path / "table.tex").read_text()
    printed = sqlite_service.cli("report", *ids, "--compare", "cosine", "replay").stdout
    assert cell in printed
    assert "Differences from study / replay" in printed
    refused = sqlite_service.cli("report", *ids, "-o", "table.docx")
    assert (refused.returncode, "use .md, .tex, .csv, .json" in refused.stderr) == (1, True)

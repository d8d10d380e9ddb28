"""LaTeX tables, as pdflatex sets them in a two-column paper."""

import re
import shutil
import subprocess
from itertools import product

import pytest

from results.shown import pivoted, report
from results.written import HOSTILE, add_experiment, add_run, add_settings, add_task_end, resolved
from stabgap_service.results.latex import escaped, latex

AWKWARD = [
    "LwF λ=3 & 50%",
    HOSTILE,
    "[naïve] Ångström 漢字 🙂 θ²≥10° “x” ?` a_b^c~ß",
    "training.backbone_lr_factor=0.001 memory.selection=herding method.distillation_strength=100",
    "W" * 120,
]
PAPERS = {
    "6.875 in": r"\setlength{\textwidth}{6.875in}\setlength{\columnsep}{0.3125in}",
    "the article class's own": "",
}


def awkward_experiment(conn):
    experiment = add_experiment(conn, "replay_study λ & " + "x" * 150)
    for (number, label), total, seed in product(enumerate(AWKWARD), (200, 500, 2000), (0, 1, 2)):
        spec = resolved(classifiers=["head", "nmc", "nmc_oracle"])
        spec |= {"method": {"name": label}, "memory": {"total": total}}
        values = dict.fromkeys(("acc", "ltb", "min_acc_in_task", "wc_acc_in_task"), 0.2 + seed / 3)
        values |= {"sg": (number - 2) * seed / 2, "sg_points": 0.1}
        final = {"head": values, "nmc": values | {"acc": 1.0, "sg": seed}, "nmc_oracle": values}
        status = "failed" if (number, seed) == (0, 2) else "succeeded"
        fields = {"variant": f"{label} memory.total={total}", "seed": seed, "status": status}
        run = add_run(conn, experiment, final, spec=spec, **fields)
        add_settings(conn, run, spec)
        add_task_end(conn, run, [0.01])
    return experiment


def narrow_pivot(conn, metrics):
    """Its first heading, `memory.total`, is wider than the labels under it."""
    experiment = add_experiment(conn)
    for method, total, seed in product(("er", "lwf"), (20, 100, 500, 2000), (0, 1)):
        if metrics == "acc,sg" and total > 100:
            continue
        spec = resolved() | {"method": {"name": method}, "memory": {"total": total}}
        final = {"head": {"acc": 0.5 + seed / 50, "ltb": 0.3}}
        run = add_run(conn, experiment, final, spec=spec, variant=f"{method} {total}", seed=seed)
        add_settings(conn, run, spec)
    return pivoted(conn, experiment, rows="method", columns="memory.total", metrics=metrics)


def reports(conn):
    experiment, by = awkward_experiment(conn), {"rows": "method", "columns": "memory.total"}
    return [
        report(conn, experiment),
        pivoted(conn, experiment, **by, metrics="acc,sg"),
        pivoted(conn, experiment, **by, metrics="acc,sg,ltb,min_acc_in_task,avg_inc_acc"),
        pivoted(conn, experiment, rows="memory.total,classifier", columns="method"),
        pivoted(conn, experiment, rows="classifier", columns="variant", metrics="acc,sg"),
        *(narrow_pivot(conn, metrics) for metrics in ("acc", "acc,sg", "acc,sg,ltb")),
    ]


@pytest.mark.parametrize("paper", PAPERS)
def test_default_and_pivoted_tables_fit_with_awkward_labels(sqlite_conn, need, tmp_path, paper):
    need(shutil.which("pdflatex"), "pdflatex")
    source = "\\clearpage\n".join(map(latex, reports(sqlite_conn)))
    preamble = rf"\documentclass[twocolumn]{{article}}\usepackage{{booktabs}}{PAPERS[paper]}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\\begin{{document}}\n{source}\\end{{document}}")

    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL)

    assert done.returncode == 0, done.stdout.decode(errors="replace")
    log = (tmp_path / "paper.log").read_text(errors="replace")
    assert re.findall(r"(?:Overfull|Float too large|Missing character).*", log) == []
    labels = re.findall(r"\\label\{(.*)\}", source)
    assert len(set(labels)) == len(labels) == source.count(r"\caption")
    assert source.isascii()


def test_a_narrow_table_takes_one_column_and_its_caption_says_how_it_was_measured(sqlite_conn):
    experiment = add_experiment(sqlite_conn, "My study")
    for seed, status in enumerate(("succeeded", "succeeded", "failed")):
        fields = {"seed": seed, "status": status, "spec": resolved(every_epochs=5)}
        add_run(sqlite_conn, experiment, {"head": {}}, split="validation", **fields)

    source = latex(report(sqlite_conn, experiment))

    assert r"\begin{table}" in source
    assert r"\label{tab:my-study-1:final}" in source
    assert (
        r"on the validation split, in \% (mean $\pm$ std): digits, class-incremental, 2 tasks; "
        "2 seeds, without 1 failed run; evaluated every 5 epochs."
    ) in source.replace(r"\allowbreak{}", "")


def test_a_caption_is_never_broken_inside_a_word(sqlite_conn):
    experiment = add_experiment(sqlite_conn)
    run = {"dataset": "experimentally_labelled-photographs", "spec": resolved("domain")}
    add_run(sqlite_conn, experiment, {"head": {}}, **run)

    captions = " ".join(re.findall(r"\\caption.*", latex(report(sqlite_conn, experiment))))

    assert "photographs" in captions and "incremental" in captions
    assert set(re.findall(r"(.)\\allowbreak", captions)) == {"_", "-"}


def test_a_clear_lead_is_bold(sqlite_conn):
    experiment = add_experiment(sqlite_conn)
    for (variant, acc), seed in product({"good": 0.9, "poor": 0.2}.items(), (0, 1)):
        add_run(sqlite_conn, experiment, {"head": {"acc": acc}}, variant=variant, seed=seed)

    source = latex(pivoted(sqlite_conn, experiment, rows="variant"))

    assert r"good & \textbf{\boldmath 90.0 $\pm$ 0.0} \\" in source
    assert r"poor & 20.0 $\pm$ 0.0 \\" in source


def test_characters_are_spelled_or_else_numbered():
    assert escaped("LwF λ=3 & 50%") == r"LwF $\lambda$=3 \& 50\%"
    assert escaped("nai\u0308ve 漢") == r"na\"{i}ve {[}U+6F22{]}"
    assert escaped("-6.1 [-14.7, 2.4] é-1") == r"$-$6.1 {[}$-$14.7, 2.4{]} \'{e}-1"

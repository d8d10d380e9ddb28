"""docs/sql.md is complete, and what it shows works."""

import csv
import io
import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from sqlalchemy import inspect

from stabgap_service.tables import READABLE

PAGE = (Path(__file__).parents[2] / "docs" / "sql.md").read_text()
QUERIES = re.findall(r"```sql\n(.*?)```", PAGE, re.DOTALL)
VIEWS = ("results", "summary", "head_vs_nmc")


def documented():
    found = {}
    for name, section in re.findall(
        r"^### `(\w+)`\n(.*?)(?=^#|\Z)", PAGE, re.DOTALL | re.MULTILINE
    ):
        found[name] = set()
        for names, meaning in re.findall(r"^\| (`.*?) \| (.+) \|$", section, re.MULTILINE):
            for column in re.findall(r"`(\w+)`", names):
                each = re.findall(r"`(\w+)`", meaning) if column.startswith("X_") else ["X"]
                found[name] |= {column.replace("X", measure) for measure in each}
    return found


def test_every_table_view_and_column_is_documented(database):
    schema = inspect(database.engine)
    actual = {name: {column["name"] for column in schema.get_columns(name)} for name in READABLE}
    assert documented() == actual
    assert set(schema.get_view_names()) == set(VIEWS)


def answer(service, study, query):
    asked = query.replace("experiment_id = 1", f"experiment_id = {study['id']}")
    return service.client.sql(asked.replace("run_id = 1", f"run_id = {study['runs'][0]['id']}"))


def test_the_queries_give_rows(service, study):
    assert len(QUERIES) == 13
    for query in QUERIES:
        frame = answer(service, study, query)
        assert len(frame), query
        assert frame.columns.is_unique, query


def test_the_parts_of_query_11_add_up_to_the_drop_of_query_3(service, study):
    drops = answer(service, study, QUERIES[2]).query("classifier == 'head'").set_index("variant")
    parts = answer(service, study, QUERIES[10]).groupby("variant").points.sum()
    assert len(parts) and dict(parts) == pytest.approx(dict(drops.drop_points[parts.index]))


@pytest.mark.parametrize("view", VIEWS)
def test_the_views_work_from_pandas_and_the_databases_own_program(service, study, need, view):
    query = f"SELECT * FROM {view} WHERE experiment_id = {study['id']}"
    database, settings = service.database, service.database.settings
    if database.is_sqlite:
        program, options = "sqlite3", ["-readonly", "-csv", "-header", database.file, query]
    else:
        program, options = "psql", ["-X", "--csv", "-c", query, settings.sql_url.get_secret_value()]
    command = [need(shutil.which(program), program), *options]

    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    frame = pd.read_sql(query, database.url.render_as_string(hide_password=False))

    measure = {"results": "avg_inc_acc", "summary": "acc_std", "head_vs_nmc": "nmc_acc"}[view]
    expected = pytest.approx(sorted(service.client.sql(query)[measure]))
    assert len(frame)
    assert sorted(frame[measure]) == expected
    assert sorted(float(row[measure]) for row in csv.DictReader(io.StringIO(printed))) == expected

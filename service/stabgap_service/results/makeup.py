"""What an experiment's runs were made of, in a form that can be set beside another's."""

from collections import defaultdict
from collections.abc import Iterable

from sqlalchemy import Connection, func, select
from typing_extensions import TypedDict

from stabgap import stored_code
from stabgap_service.results.conditions import DERIVED
from stabgap_service.results.labels import value_text
from stabgap_service.store import experiments
from stabgap_service.store.code import archive
from stabgap_service.tables import attempts, run_params, runs


class Makeup(TypedDict):
    """Each key has every value that some run has."""

    settings: dict[str, list[str]]
    code: dict[str, list[str]]
    """Packages' versions, and digests of plug-ins and of each stored file."""


def makeup_of(conn: Connection, experiment_id: int) -> Makeup:
    in_experiment, param = runs.c.experiment_id == experiment_id, run_params.c
    firsts = select(func.min(runs.c.id)).where(in_experiment).group_by(runs.c.variant)
    stated = select(param.key, param.value, param.number).where(param.run_id.in_(firsts))
    stated = stated.where(param.key.not_in(["name", "tags"]))  # no settings, and may be edited
    settings = [
        (key, value_text(number) if number is not None else "none" if text is None else text)
        for key, text, number in conn.execute(stated.order_by(param.run_id))
        if not key.startswith(DERIVED)
    ]
    seeds = conn.scalars(select(runs.c.seed).where(in_experiment).distinct().order_by(runs.c.seed))
    settings += [("seeds", str(seed)) for seed in seeds]
    used = select(attempts.c.versions, attempts.c.plugins).join(runs).where(in_experiment)
    rows = conn.execute(used.order_by(attempts.c.run_id, attempts.c.number))
    code = [pair for row in rows for names in row for pair in (names or {}).items()]
    posted = experiments.require(conn, experiment_id)
    if posted["code"]:
        files = stored_code.unpack(archive(conn, posted["code"]))
        code += [(name, stored_code.digest({name: files[name]})[:12]) for name in files]
    return {"settings": _gathered(settings), "code": _gathered(code)}


def _gathered(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for key, value in dict.fromkeys(pairs):
        found[key].append(value)
    return dict(sorted(found.items()))

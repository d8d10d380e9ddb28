"""Which experiments a search, an owner or some tags mean."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, Connection, Text, column, exists, func, or_, select

from stabgap_service.tables import experiments, runs


def filters(
    conn: Connection, search: str | None, owner: str | None, tags: Sequence[str]
) -> list[ColumnElement[bool]]:
    found: list[ColumnElement[bool]] = [exists().where(_each_tag(conn) == tag) for tag in tags]
    found += [_matches(conn, search)] if search else []
    return found + ([experiments.c.owner == owner] if owner else [])


def _each_tag(conn: Connection) -> ColumnElement[str]:
    """As text, since SQLite's JSON escapes every letter beyond ASCII."""
    items = func.json_each if conn.dialect.name == "sqlite" else func.jsonb_array_elements_text
    return items(experiments.c.tags).table_valued(column("value", Text)).c.value


def _matches(conn: Connection, search: str) -> ColumnElement[bool]:
    def within(*fields: ColumnElement[str]) -> ColumnElement[bool]:
        return or_(*(field.icontains(search, autoescape=True) for field in fields))

    own = experiments.c
    trained = select(runs.c.experiment_id).where(within(runs.c.method, runs.c.dataset))
    named = within(own.name, own.notes, own.owner) | exists().where(within(_each_tag(conn)))
    return or_(named, own.id.cast(Text) == search.removeprefix("#"), own.id.in_(trained))

"""The PostgreSQL login that may only select results, under which users' SQL runs."""

from sqlalchemy import URL

from stabgap_service.db import query_process
from stabgap_service.db.database import Database, libpq_url, parse_url
from stabgap_service.errors import SetupError
from stabgap_service.settings import Settings
from stabgap_service.tables import READABLE

HOW_TO = (
    "set STABGAP_SQL_URL to postgresql://NEW_USER:PASSWORD@HOST/DATABASE and run "
    "`stabgap db upgrade`, which creates that login with the right to select the result tables."
)
_BRIEFLY = {"connect_timeout": "5"}


def create_reader(database: Database) -> str:
    """Grant the tables to the login in STABGAP_SQL_URL, first making it if it cannot connect."""
    import psycopg
    from psycopg import sql

    url = reader_url(database.settings)
    if not url.username or url.username == database.url.username:
        raise SetupError(f"SQL needs a login of its own: {HOW_TO}")
    role, schema = sql.Identifier(url.username), sql.Identifier(database.schema)
    try:
        with psycopg.connect(libpq_url(database.url)) as conn:
            found = conn.execute("SELECT 1 FROM pg_roles WHERE rolname = %s", [url.username])
            connects, password = _try_login(url, exists=(exists := bool(found.fetchone())))
            if not connects:
                verb = sql.SQL("ALTER" if exists else "CREATE")
                conn.execute(sql.SQL("{} ROLE {} LOGIN").format(verb, role))
            if password and not connects:
                # Hashed here, so that the server's log cannot hold the password.
                secret = conn.pgconn.encrypt_password(password, url.username.encode()).decode()
                conn.execute(sql.SQL("ALTER ROLE {} PASSWORD {}").format(role, secret))
            names = sql.SQL(", ").join(map(sql.Identifier, READABLE))
            conn.execute(sql.SQL("GRANT SELECT ON {} TO {}").format(names, role))
            # Only a schema's owner can; anyone else gets a warning, and no error.
            conn.execute(sql.SQL("GRANT USAGE ON SCHEMA {} TO {}").format(schema, role))
            asked = [url.username, database.schema]
            usable = conn.execute("SELECT has_schema_privilege(%s, %s, 'USAGE')", asked).fetchall()
    except psycopg.errors.InsufficientPrivilege:
        raise SetupError(
            f"the login {url.username} cannot connect, and {database.url.username} may not create "
            f"or change logins. Check STABGAP_SQL_URL, or ask an administrator to run `CREATE ROLE "
            f"{role.as_string()} LOGIN PASSWORD '...'`; then run `stabgap db upgrade` again."
        ) from None
    except psycopg.Error as error:
        cause = query_process.first_line(error)
        raise SetupError(f"cannot create the login {url.username}: {cause}") from None
    if not usable[0][0]:
        raise SetupError(
            f"the login {url.username} may not use the tables' schema. Ask its owner to run "
            f"`GRANT USAGE ON SCHEMA {schema.as_string()} TO {role.as_string()}`."
        )
    return url.username


def _try_login(url: URL, *, exists: bool) -> tuple[bool, bytes]:
    """Whether it connects, and its password, which may be from .pgpass."""
    from psycopg.pq import ConnStatus, PGconn

    # After a failed login PgBouncer turns the next away for a while, so a hopeless one stops short.
    begin = PGconn.connect if exists else PGconn.connect_start
    tried = begin(libpq_url(url.update_query_dict(_BRIEFLY)).encode())
    answer = tried.status == ConnStatus.OK, tried.password
    tried.finish()
    return answer


def reader_url(settings: Settings) -> URL:
    if settings.sql_url is None:
        raise SetupError(f"on PostgreSQL, SQL needs a login of its own: {HOW_TO}")
    return parse_url(settings.sql_url.get_secret_value(), settings, "STABGAP_SQL_URL")

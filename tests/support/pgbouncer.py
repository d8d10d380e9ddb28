"""A PgBouncer of our own in transaction mode, on loopback."""

import shutil
import subprocess
from contextlib import contextmanager

from sqlalchemy import make_url

from support.processes import free_port, listens, until

PROGRAM = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
SETTINGS = """
[databases]
* = host=127.0.0.1 port={server}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {logins}
admin_users = stabgap
pool_mode = transaction
server_round_robin = 1
min_pool_size = 3
default_pool_size = 6
"""


@contextmanager
def pooled(postgres, stated):
    """The same settings through the pooler, which changes connections as often as it can."""
    port, urls = free_port(), {name: make_url(url) for name, url in stated.items()}
    logins, settings = postgres.folder / f"{port}.logins", postgres.folder / f"{port}.ini"
    logins.write_text("".join(f'"{url.username}" "{url.password}"\n' for url in urls.values()))
    settings.write_text(SETTINGS.format(server=postgres.port, port=port, logins=logins))
    with subprocess.Popen([PROGRAM, "-q", settings], user=postgres.user) as process:
        try:
            until(lambda: listens(port), "PgBouncer")
            yield {name: url.set(port=port).render_as_string(False) for name, url in urls.items()}
        finally:
            process.kill()

"""An nginx of our own on loopback, as a lab's portal: a path prefix, and a login of its own."""

import shutil
import subprocess
from contextlib import contextmanager

from support.processes import free_port, listens, until

PROGRAM = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
LOGIN = {"username": "portal", "password": "portal-secret"}
SETTINGS = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port};
        auth_basic portal;
        auth_basic_user_file logins;
        location /removed/ {{ proxy_pass {service}/; }}
        location {kept}/ {{ proxy_pass {service}; }}
    }}
}}
"""


@contextmanager
def portal(folder, service, kept):
    """Its address. The service is under /removed/, and under `kept`, which is passed on."""
    port = free_port()
    (folder / "logins").write_text("{username}:{{PLAIN}}{password}\n".format(**LOGIN))
    (folder / "nginx.conf").write_text(SETTINGS.format(port=port, service=service, kept=kept))
    with subprocess.Popen([PROGRAM, "-p", folder, "-c", "nginx.conf", "-e", "log"]) as process:
        try:
            until(lambda: listens(port), "nginx")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()

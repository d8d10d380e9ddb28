"""The API over real HTTP in this process, with no Ray: runs are stored, and never trained."""

from contextlib import contextmanager

import httpx

from stabgap_api.server import serving


@contextmanager
def api(settings, **changed):
    with serving(settings.model_copy(update=changed), dispatch=False, quiet=True) as running:
        options = {"timeout": 120, "trust_env": False, "verify": False}
        headers = {"Authorization": f"Bearer {running.token}"}
        limits = httpx.Limits(max_connections=None)
        with httpx.Client(base_url=running.url, headers=headers, limits=limits, **options) as http:
            yield http

"""The FastAPI application."""

import logging
import time
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stabgap import __version__
from stabgap_api.rest import experiments, imports, reports, runs, system
from stabgap_api.rest.concurrency import make_limits
from stabgap_api.rest.dependencies import Service
from stabgap_api.rest.responses import DOCUMENTED, JsonResponse, handle_errors

log = logging.getLogger("stabgap.api")
DASHBOARD = Path(__file__).parents[1] / "dashboard"
_HEADERS = {
    # Vega styles its own elements inline. Scripts, and every request, stay on this origin.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}


def create_app(service: Service) -> FastAPI:
    # FastAPI's own documentation pages load scripts from the internet.
    app = FastAPI(
        title="stabgap",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        responses=DOCUMENTED,
        default_response_class=JsonResponse,
    )
    app.state.service = service
    app.state.limits = make_limits(service.database.settings)
    handle_errors(app)
    app.add_middleware(_HeadersAndMetrics)
    app.add_middleware(_PathPrefix, prefix=service.database.settings.path_prefix)
    for module in (experiments, runs, imports, reports, system):
        app.include_router(module.router)

    @app.get("/", include_in_schema=False)
    def dashboard() -> FileResponse:
        return FileResponse(DASHBOARD / "index.html")

    app.mount("/static", StaticFiles(directory=DASHBOARD))
    return app


class _PathPrefix:
    """Middleware that answers under a proxy's path too, since some proxies do not remove it."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self.app, self.prefix = app, prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if f"{scope['path']}/".startswith(f"{self.prefix}/"):
            scope["root_path"] = self.prefix
        await self.app(scope, receive, send)


class _HeadersAndMetrics:
    """Middleware that adds the safety headers, and counts and logs each request."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def observed(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                # Or a browser would keep the dashboard's old files after an upgrade.
                headers.setdefault("Cache-Control", "no-cache")
                route = getattr(scope.get("route"), "path", None)
                method, seconds = scope["method"], time.perf_counter() - started
                known = route is not None and message["status"] != 405  # labels must be bounded
                system.REQUESTS.labels(
                    method if known else "other", route or "other", message["status"]
                ).inc()
                system.LATENCY.labels(route or "other").observe(seconds)
                level = logging.DEBUG if method == "GET" else logging.INFO
                facts = {"status": message["status"], "seconds": round(seconds, 4)}
                log.log(level, "%s %s", method, scope["path"], extra=facts)
            await send(message)

        await self.app(scope, receive, observed)

"""Limits on how many expensive requests run at once, so that other routes keep their threads."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from fastapi import Depends, HTTPException, Request

from stabgap_api.rest.dependencies import Received
from stabgap_service.settings import Settings

MOST_WAITING = 60
_WAIT_SECONDS = 60


class ConcurrencyLimit:
    """A request waits here in the event loop, where it holds no thread."""

    def __init__(self, what: str, at_once: int, wait_seconds: float) -> None:
        self.what, self.at_once, self.wait_seconds = what, at_once, wait_seconds
        self._turns, self._waiting = asyncio.Semaphore(at_once), 0

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        if self._waiting >= MOST_WAITING:
            raise self._busy(f"{MOST_WAITING} more are waiting")
        self._waiting += 1
        try:
            async with asyncio.timeout(self.wait_seconds):
                await self._turns.acquire()
        except TimeoutError:
            raise self._busy(f"this one got no turn in {self.wait_seconds:g} s") from None
        finally:
            self._waiting -= 1
        try:
            yield
        finally:
            self._turns.release()

    def _busy(self, why: str) -> HTTPException:
        detail = (
            f"the service takes {self.at_once} {self.what} at once, and {why}; try again shortly."
        )
        return HTTPException(429, detail, {"Retry-After": "2"})


def make_limits(settings: Settings) -> dict[str, ConcurrencyLimit]:
    return {
        "sql": ConcurrencyLimit("queries", 4, settings.sql_seconds),
        "results": ConcurrencyLimit("requests for figures, reports or results", 4, _WAIT_SECONDS),
        "specs": ConcurrencyLimit("requests that check a spec", 2, _WAIT_SECONDS),
        "folders": ConcurrencyLimit("imports or bundles", 2, _WAIT_SECONDS),
    }


def take_turn(request: Request, kind: str) -> AbstractAsyncContextManager[None]:
    """Wait until the service has room for one more request of this kind, or answer 429."""
    limit: ConcurrencyLimit = request.app.state.limits[kind]
    return limit.turn()


def _limited(kind: str) -> list[Any]:
    # The body arrives before the turn and the answer leaves after it, so a slow line holds none.
    async def hold_turn(request: Request, _: Received) -> AsyncIterator[None]:
        async with take_turn(request, kind):
            yield

    return [Depends(hold_turn, scope="function")]


SQL_LIMIT, RESULTS_LIMIT = _limited("sql"), _limited("results")
SPECS_LIMIT, FOLDERS_LIMIT = _limited("specs"), _limited("folders")

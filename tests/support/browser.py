"""The system's Chromium, kept off the network."""

import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 40_000
"""For a page to answer. Like the next, it only ends a test that has already failed."""
TRAINING_MS = 240_000
"""For a wait that includes the start of Ray, or a run's training."""
OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]


@contextmanager
def chromium(need):
    found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    program = need(next(filter(None, found), None), "Chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=program, args=OFFLINE)) as launched,
    ):
        yield launched

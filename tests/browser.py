"""A real browser, and a real TensorBoard for it to look at."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.request import ProxyHandler, build_opener

import pytest
from playwright.sync_api import sync_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_PATIENCE_SECONDS = 120


@contextmanager
def chromium():
    """The one in $CHROMIUM or on PATH. Without one the test is skipped, except in CI."""
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path, args=["--disable-gpu", "--disable-quic"]
        )
        yield browser
        browser.close()


@contextmanager
def page_at(browser, address, width, height):
    """It can fetch nothing from another machine."""
    page = browser.new_page(viewport={"width": width, "height": height})
    page.set_default_timeout(_PATIENCE_SECONDS * 1_000)
    page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
    page.goto(address)
    yield page
    page.close()


@contextmanager
def tensorboard(folder, last_tag):
    """Its address, once it has read as far as `last_tag`."""
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", folder]
    command += ["--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = (re.search(r"http://127\.0\.0\.1:\d+/", line) for line in server.stderr)
            address = next(filter(None, said))[0]
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while last_tag not in str(fetch(address, "data/plugin/text/tags")):
                assert time.monotonic() < deadline
                time.sleep(0.2)
            yield address
        finally:
            server.terminate()


def fetch(address, route):
    with build_opener(ProxyHandler({})).open(address + route) as answer:
        return json.load(answer)


def is_on_screen(locator):
    """Wholly, with no scrolling."""
    box, screen = locator.bounding_box(), locator.page.viewport_size
    return bool(box) and all(
        0 <= box[start] <= screen[size] - box[size]
        for start, size in (("x", "width"), ("y", "height"))
    )

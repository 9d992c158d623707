"""Chromium, and ways to read the status page and the HTML report as a user would."""

import contextlib
import os
import re
import shutil
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

MARKUP = '<img src="x" onerror="document.title=1"><!-- data --><script>document.title=2</script><!-- & 损失'
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}

expect.set_options(timeout=30_000)


@contextlib.contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))))
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[offline, "--no-proxy-server"])


@contextlib.contextmanager
def visit(browser, url):
    """Opens a page. Any script error, refused resource or request to somewhere else fails the test."""
    page, faults = browser.new_page(viewport=DESKTOP), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: re.search("ERR_(CONN|EMPTY)", message.text) or faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
    page.goto(url)
    try:
        yield page
    finally:
        page.close()
    assert not faults, faults


def check_layout(page, name):
    """Asserts that a phone shows the first finding at once, and needs no scrolling sideways.

    With PAGE_SCREENSHOTS set to a folder, it leaves pictures there.
    """
    folder = os.environ.get("PAGE_SCREENSHOTS")
    for size, scheme, suffix in ((PHONE, "dark", "-phone"), (DESKTOP, "light", "")):
        page.set_viewport_size(size)
        page.evaluate("scrollTo(0, 0); new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
        if page.locator(".finding:visible").count():
            expect(page.locator(".finding:visible strong").first).to_be_in_viewport(ratio=1)
        if folder:
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=Path(folder, f"{name}{suffix}.png"), full_page=True, caret="initial")


def row(page, rank):
    return page.locator(f'tbody[data-key="{rank}"]')


def chart(page, title):
    return page.locator("figure", has=page.get_by_role("img", name=title, exact=True))


def strokes(figure, line=0):
    """The unbroken stretches of one of a chart's lines, each as a list of pixels (x, y)."""
    paths = figure.evaluate("one => [...one.querySelectorAll('.curve')].map(path => path.getAttribute('d'))")
    stretches = paths[line].split("M")[1:] if paths else []
    return [[tuple(map(float, point.split())) for point in one.partition("m")[0].split("L")] for one in stretches]


def peak(figure, line=0):
    return min((point for stretch in strokes(figure, line) for point in stretch), key=lambda point: point[1])


def ticks(figure, axis):
    return figure.locator(f"text.{axis}")


def hover(figure, x, y=80):
    figure.locator("svg").hover(position={"x": x, "y": y})
    return figure.get_by_role("tooltip")


def drag(figure, start, end):
    hover(figure, start)
    figure.page.mouse.down()
    hover(figure, end)
    figure.page.mouse.up()

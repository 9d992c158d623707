"""Takes the README's picture: the status page while the demo has a NaN."""

import shutil
import subprocess
import sys
import tempfile

from playwright.sync_api import sync_playwright

with tempfile.TemporaryDirectory() as state, sync_playwright() as playwright:
    options = ["--fault=nan", "--fault-step=1500", "--steps=3000", "--port=0", f"--dir={state}"]
    with subprocess.Popen([sys.executable, "-m", "otel_train", "demo", *options], stdout=subprocess.PIPE) as demo:
        try:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1280, "height": 420}, device_scale_factor=1.5)
            page.goto(demo.stdout.readline().split()[1].decode())
            page.wait_for_selector("td.bad", timeout=300_000)
            page.wait_for_timeout(6000)
            page.screenshot(path="docs/status-page.png", full_page=True)
        finally:
            demo.terminate()

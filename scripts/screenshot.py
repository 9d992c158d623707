"""Takes the README's picture: the status page while the demo has a NaN."""

import os
import shutil
import subprocess
import sys
import tempfile

from playwright.sync_api import expect, sync_playwright

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    options = ["--fault=nan", "--fault-step=1000", "--steps=3000", "--port=0", "--linger=0", f"--dir={folder}/state"]
    command = [sys.executable, "-m", "otel_train", "demo", *options]
    # The picture should not list the runs of whoever takes it.
    environment = {**os.environ, "OTEL_TRAIN_RECORDS": f"{folder}/records"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as demo:
        try:
            assert demo.stdout
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1280, "height": 420}, device_scale_factor=1.5)
            page.goto(demo.stdout.readline().split()[1])
            page.wait_for_selector(".nonfinite-label", timeout=300_000)

            # The README's caption promises these.
            expect(page.locator(".finding strong").first).to_contain_text("on rank 1")
            expect(page.locator('[data-label="Rank"]')).to_have_text(["1", "0"])
            # This line has the host and the paths of whoever takes the picture.
            page.evaluate("document.styleSheets[0].insertRule('.origin { display: none }')")
            page.screenshot(path="docs/status-page.png", full_page=True)
        finally:
            demo.terminate()

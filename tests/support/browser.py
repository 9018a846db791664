"""Drive the web console in headless Chromium. Shared with the benchmarks."""

import re
import shutil
from contextlib import contextmanager

from epics_harness import BEAMTWIN_COMMAND, wait_until
from playwright.sync_api import expect, sync_playwright

CHROMIUM_PATH = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-gpu"]
RESOLVER_FLAG = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
# Chromium reads only the last `--disable-features`, so the first three lines repeat those that Playwright disables to
# stay offline and deterministic. The others render the browser's own toolbar, for 2 s of CPU time per page.
DISABLED_FEATURES = (
    *("AimEnabled", "MediaRouter", "NetworkTimeServiceQuerying", "OptimizationHints", "PreconnectToSearch"),
    *("AvoidCorsURLLoaderRestartOnRedirect", "AvoidUnnecessaryBeforeUnloadCheckSync", "DestroyProfileOnBrowserClose"),
    *("HttpsFirstBalancedModeAutoEnable", "HttpsUpgrades", "LensOverlay", "PaintHolding"),
    *("InitialWebUI", "PreloadTopChromeWebUI", "SpareRendererForSitePerProcess", "WebUIReloadButton"),
    *("WebUIOmniboxAimPopup", "WebUIOmniboxFullPopup", "WebUIOmniboxPopup"),
)

expect.set_options(timeout=30_000)


@contextmanager
def launch_chromium():
    """Yield a headless Chromium with background networking disabled."""
    with sync_playwright() as playwright:
        flags = [*OFFLINE_FLAGS, RESOLVER_FLAG, f"--disable-features={','.join(DISABLED_FEATURES)}"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=flags)
        yield browser
        browser.close()


def open_page(browser, url, viewport_size=(1366, 768)):
    """Open `url` and return the page once it is connected. `viewport_size` is (width, height) in pixels.

    `page.errors` collects script errors, content security policy violations and requests to other origins.
    """
    page = browser.new_page(viewport={"width": viewport_size[0], "height": viewport_size[1]})
    page.errors = []
    origin = url.split("#")[0]

    def record_policy_violation(message):
        if "Security Policy" in message.text:
            page.errors.append(message.text)

    def record_cross_origin_request(request):
        if not request.url.startswith(origin):
            page.errors.append(request.url)

    page.on("pageerror", lambda error: page.errors.append(error.stack or error.message))
    page.on("console", record_policy_violation)
    page.on("request", record_cross_origin_request)
    page.goto(url)
    expect(page.locator("body")).not_to_have_class(re.compile("lost"))
    return page


def locate_pv(page, pv):
    """Return the locator of the first element that displays TWIN:`pv`."""
    return page.locator(f'[data-pv="TWIN:{pv}"]').first


def wait_for_console_url(harness, process_name):
    """Wait until the process `process_name` has logged a console URL, and return the last one."""
    urls = wait_until(lambda: re.findall(r"(?:console:|is at|open) +(http\S+)", harness.read_log(process_name)), 120)
    return urls[-1]


def start_console(harness, config, *options, ready_text="The console", process_name="console"):
    """Start `beamtwin console` on a free port, wait for `ready_text` in its log, and return its URL."""
    command = [*BEAMTWIN_COMMAND, "console", config, "--port", 0, *options]
    harness.start_process(process_name, command, ready_text=ready_text)
    return wait_for_console_url(harness, process_name)

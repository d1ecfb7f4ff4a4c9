import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event

import pytest
from review_client import ReviewServer
from review_driver import DESKTOP, ReviewPage

import track_transfer as tt

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.fixture(scope="session")
def browser():
    sync_api = pytest.importorskip("playwright.sync_api")
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def open_page(browser):
    """Opens a path or an address in a new profile, or in that of `beside`. Any script error fails the test."""
    errors = []

    def open_review_page(target, device=DESKTOP, beside=None, dismiss_help=True):
        is_file = not isinstance(target, str)
        context = beside.page.context if beside else browser.new_context(**device, offline=is_file)
        page = context.new_page()
        page.set_default_timeout(20_000)
        page.on("pageerror", errors.append)
        if is_file:
            page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto(target.as_uri() if is_file else target)
        review_page = ReviewPage(page)
        review_page.wait_until_loaded()
        if dismiss_help and page.is_visible("#help"):
            page.click("#help button")
        return review_page

    yield open_review_page
    for context in browser.contexts:
        context.close()
    assert not errors


@pytest.fixture
def start_server():
    """Runs `serve_review` in a thread until the test ends."""
    servers = []

    def start_review_server(run, **options):
        address, stop = Future(), Event()
        task = executor.submit(tt.serve_review, run, device="cpu", on_ready=address.set_result, stop=stop, **options)
        task.add_done_callback(lambda done: address.done() or address.set_exception(done.exception()))
        servers.append(ReviewServer(address.result(), stop, task))
        return servers[-1]

    with ThreadPoolExecutor() as executor:
        try:
            yield start_review_server
        finally:
            for server in servers:
                server.stop()

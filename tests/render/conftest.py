"""A real browser for report.html."""

import shutil

import pytest

from gradscope.render.folder import render_files


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        pytest.skip("there is no chromium on the PATH")
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=executable)
        yield chromium
        chromium.close()


@pytest.fixture(params=[1280, 400])
def width(request):
    return request.param


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens a report, and fails the test if the page logs an error or asks for anything but itself."""
    page = browser.new_page()
    page.set_default_timeout(10_000)
    path = tmp_path / "report.html"
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: request.url.startswith(path.as_uri()) or problems.append(request.url))

    def open_report(report, width=1280, fragment=""):
        path.write_bytes(render_files(report).files["report.html"])
        page.set_viewport_size({"width": width, "height": 720})
        page.goto(path.as_uri() + fragment)
        return page

    yield open_report
    page.close()
    assert problems == []

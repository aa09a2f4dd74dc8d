import os
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from hoistcheck.reporting.model.settings import View
from hoistcheck.reporting.render.page import render_html
from tests.reporting.render.support import profiled
from tests.reporting.support import AWKWARD, build, report, weight, widening

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    path = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), ""
    )
    if not path:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("no Chromium is on PATH. `make browser` installs it, as root on Debian.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a report, and fails the test if the page makes a request or logs anything."""
    page, path, events = browser.new_page(), tmp_path / "report.html", []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(str(error)))

    def open_report(made):
        path.write_text(render_html(made, View()), encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert events == [path.as_uri()]


def listed(page):
    return page.locator("#candidates tbody tr:visible td:first-child").all_text_contents()


@pytest.mark.compiles
def test_sort_search_and_select(opened):
    page = opened(widening("w10", "w9", "other"))
    assert listed(page) == ["other", "w9", "w10"]
    for column, order in (
        ("source", ["other", "w9", "w10"]),
        ("source", ["w10", "w9", "other"]),
        ("weight", ["other", "w9", "w10"]),
        ("weight", ["w10", "w9", "other"]),
    ):
        page.click(f"#candidates th button:text-is('{column}')")
        assert listed(page) == order
    page.fill("#search", "W FOLD")
    assert (listed(page), page.text_content("#count")) == (["w10", "w9"], "2 of 3")

    page.click("#candidates td:text-is('w9')")
    assert page.text_content("#selection h3") == "w9"
    assert "narrow data was widened" in page.text_content("#selection")
    assert page.locator("#maps rect.chosen").count() == 2
    root, cut, wide = (
        page.locator(f"#selection {part}").bounding_box()["y"]
        for part in (".root > rect", ".cut line", ".widens > rect")
    )
    assert root < cut < wide

    page.click("#maps rect.load")
    assert page.text_content("#selection h3") == "other"
    assert page.locator("#candidates tr.chosen:visible").count() == 1
    assert page.locator("#latency circle").count() == 12


@pytest.mark.compiles
def test_names_stay_text(opened):
    made = widening(*AWKWARD, model=AWKWARD[1], arguments=AWKWARD)
    page = opened(
        replace(made, builds=(made.builds[0], replace(made.builds[1], policy=AWKWARD[1])))
    )
    assert listed(page) == [*AWKWARD][::-1]
    for row in (7, 8):
        page.locator("#candidates tbody tr").nth(row).press("Enter")
        assert page.text_content("#selection h3") == AWKWARD[8 - row]
    page.fill("#search", AWKWARD[5].upper())
    assert listed(page) == [AWKWARD[5]]
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)


@pytest.mark.compiles
def test_a_model_with_no_weights_that_did_not_run(opened):
    page = opened(report(build("stock", [], times=(), estimated=True)))
    assert "nothing to hoist" in page.text_content("#selection")
    assert "~1,000 B" in page.text_content("#figures")


@pytest.mark.compiles
def test_a_profile_is_drawn_to_scale(opened):
    page = opened(profiled(*AWKWARD[:3]))
    steps = page.locator(".timeline").first.locator("rect")
    assert [step.get_attribute("width") for step in steps.all()] == ["93.3", "186.7", "280.0"]
    assert steps.nth(1).text_content() == f"{AWKWARD[1]}: 200 B, 2.00 ms"
    held, live = (page.locator(f"path.{kind}").first.bounding_box() for kind in ("held", "scratch"))
    assert live["height"] / held["height"] == pytest.approx(300 / 1300, abs=0.01)
    table = page.locator("#time table").first
    assert table.locator("tbody th").all_text_contents()[:3] == [*AWKWARD[2::-1]]
    widths = [bar.bounding_box()["width"] for bar in table.locator(".meter i").all()]
    assert widths[0] / widths[2] == pytest.approx(3, abs=0.05)
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)


def test_a_thousand_weights_fit_in_a_megabyte():
    names = [
        f"model.layers.{number // 7}.self_attn.proj_{number % 7}.weight" for number in range(1000)
    ]
    stock, compact = ([weight(name, 576, at) for name in names] for at in ("load", "inline"))
    made = report(build("stock", stock[:1]), build("compact", compact[:1]))
    chains = tuple(replace(made.candidates[0], id=row.candidate, name=row.name) for row in stock)
    made = replace(
        made, builds=(build("stock", stock), build("compact", compact)), candidates=chains
    )
    assert len(render_html(made, View()).encode()) < 1_000_000

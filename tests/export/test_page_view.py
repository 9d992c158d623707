"""The view that the status page and the HTML report share, in Chromium, on made-up reports."""

import contextlib
import subprocess

import pytest
from playwright.sync_api import expect

from otel_train.export.page import report_page
from tests.support.browser import MARKUP, PHONE, chart, check_layout, chromium, drag, hover, peak, strokes, ticks, visit
from tests.support.system import ROOT, wait_for

BEGAN = 1_800_000_000


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    def show(*runs, seconds=10_000):
        path = tmp_path / "report.html"
        path.write_text(report_page({"time": BEGAN + seconds, "findings": [], "runs": runs}), "utf-8")
        page = stack.enter_context(visit(browser, path.as_uri()))
        expect(page.locator(".curve").first).to_be_attached()
        return page

    with contextlib.ExitStack() as stack:
        yield show


def loss(values, steps=None, **fields):
    steps = steps or range(1, len(values) + 1)
    line = {"rank": 0, "time": [BEGAN + i for i in range(len(values))], "step": list(steps), "value": values}
    return {"name": "loss", "title": "Loss", "unit": "", "lines": [line], "band": None, "nonfinite": [], **fields}


def finding(**fields):
    words = {"summary": "gpt has hung", "where": None, "evidence": [], "advice": "", "stacks": {}, "outcome": None}
    facts = {"kind": "stall", "number": 1, "severity": "warning", "ranks": [0], "step": 3, "since": BEGAN + 2}
    return {**words, **facts, "ended": None, **fields}


def rank(number, **fields):
    unknown = dict.fromkeys(("stage", "step", "loss", "problem", "host"))
    known = {"rank": number, "state": "running", "at_fault_in": [], "stack": [], "section_seconds": {}}
    return {**unknown, **known, **fields}


def account(*curves, **fields):
    summary = {"run": "gpt", "run_id": "7", "outcome": "running", "began": BEGAN, "updated": BEGAN + 9, "step": 9}
    rest = {"command": None, "hosts": [], "findings": [], "stage_seconds": {}, "problems": [], "ranks": [rank(0)]}
    return {**summary, **rest, "rank_count": 1, "curve_ranks": 1, "curves": curves, **fields}


def spiky():
    return loss([500 if step == 6_543 else 1 + 300 / (100 + step) for step in range(1, 10_001)])


def test_the_script_passes_the_type_check():
    tsc = ROOT / "tests/grafana/schema/node_modules/.bin/tsc"
    result = subprocess.run([tsc, "--project", ROOT / "otel_train/export/page/script"], capture_output=True, text=True)

    assert result.returncode == 0, result.stdout


def test_a_spike_of_one_step_in_ten_thousand_is_drawn_and_can_be_read_on_a_phone(show):
    page = show(account(spiky()))
    page.set_viewport_size(PHONE)
    figure = chart(page, "Loss")
    wait_for(lambda: strokes(figure)[0][-1][0] < 350)

    x, y = peak(figure)
    assert y < 30
    expect(hover(figure, x + 2, y)).to_contain_text("rank 0: 500 step 6,543")


def test_a_log_scale_shows_what_a_spike_has_flattened(show):
    figure = chart(show(account(spiky())), "Loss")

    def fall():
        return strokes(figure)[0][-1][1] - strokes(figure)[0][0][1]

    assert fall() < 2
    figure.get_by_role("button", name="Log").click()
    expect(ticks(figure, "y")).to_have_text(["3", "10", "30", "100", "300"])
    assert fall() > 25


def test_a_drag_zooms_all_charts_and_fits_their_values_until_it_is_reset(show):
    page = show(account(spiky(), loss([1e-4] * 10_000, name="learning_rate", title="Learning rate")))
    figure, other = chart(page, "Loss"), chart(page, "Learning rate")
    drag(figure, 62, 120)

    expect(ticks(other, "x").last).to_have_text("1,500")
    expect(ticks(figure, "y").last).to_have_text("4")
    page.get_by_role("button", name="Reset zoom").click()
    expect(ticks(other, "x").last).to_have_text("10,000")


@pytest.mark.parametrize("missing", [None, "NaN", "Infinity"])
def test_a_value_that_is_missing_or_not_finite_breaks_the_line(show, missing):
    figure = chart(show(account(loss([3, 2, missing, 2, 1]))), "Loss")

    before, after = strokes(figure)
    expect(hover(figure, (before[-1][0] + after[0][0]) / 2)).to_have_text("No value here")


def test_steps_that_go_back_break_the_line_by_step_and_not_by_time(show):
    page = show(account(loss([4, 3, 2, 3, 2, 1], steps=[1, 2, 3, 2, 3, 4])))

    assert len(strokes(chart(page, "Loss"))) == 2
    page.get_by_role("button", name="By time").click()
    assert len(strokes(chart(page, "Loss"))) == 1


def test_a_spike_without_a_step_is_drawn_at_the_next_one_and_says_so(show):
    figure = chart(show(account(loss([3, 500, 2, 1], steps=[1, None, 20, 30]))), "Loss")

    assert peak(figure)[0] == strokes(figure)[0][2][0]
    expect(hover(figure, *peak(figure))).to_contain_text("500 step unknown")


def test_an_open_hang_makes_the_time_axis_run_on_with_nothing_drawn(show):
    figure = chart(show(account(loss([3, 2, 1]), findings=[finding()]), seconds=100), "Loss")

    assert strokes(figure)[0][-1][0] < 80
    assert figure.locator(".incident").bounding_box()["width"] > 250


@pytest.mark.parametrize("values", [[0, 0], [2.5], [-3, -3], [1e-320, 1e308], [-1e308, 1e308], ["NaN"], [1, 1 + 1e-15]])
def test_odd_values_draw_without_an_error_on_either_scale(show, values):
    figure = chart(show(account(loss(values))), "Loss")

    for _ in ("linear", "log"):
        assert "NaN" not in figure.inner_html()
        expect(hover(figure, 62)).to_be_visible()
        figure.get_by_role("button", name="Log").click()


def test_ended_findings_beyond_three_are_folded_and_no_longer_mark_a_rank(show):
    ended = [finding(number=number, ended=BEGAN + 5, outcome="the job has moved on") for number in range(5)]
    page = show(account(loss([1, 2]), findings=ended))

    expect(page.locator(".finding:visible")).to_have_count(3)
    expect(page.locator("tbody .fault")).to_have_count(0)
    page.get_by_text("2 more that ended").click()
    expect(page.locator(".finding:visible")).to_have_count(5)


def test_thousands_of_ranks_fit_a_phone_and_the_legend_says_how_many_the_band_covers(show):
    points = {"time": [BEGAN, BEGAN + 9], "step": [1, 9], "high_step": [1, 9], "high_rank": [0, 1]}
    band = {**points, "low": [2, 1], "middle": [3, 2], "high": [4, 3]}
    seconds = {"data": 1, "compute": 6, "sync": 3}
    ranks = [rank(number, waiting=number > 0, section_seconds=seconds) for number in range(2048)]
    fields = {"ranks": ranks, "rank_count": 2048, "curve_ranks": 64, "findings": [finding()]}
    page = show(account(loss([], lines=[], band=band), **fields), seconds=20)

    expect(page.locator(".states")).to_contain_text("2,047 waiting")
    expect(page.locator(".controls")).to_contain_text("64 of 2,048 ranks")
    check_layout(page, "2048-ranks")


def test_every_text_in_a_report_stays_text(show):
    words = {"summary": MARKUP, "where": MARKUP, "evidence": [MARKUP], "advice": MARKUP, "stacks": {MARKUP: [MARKUP]}}
    fields = {"command": MARKUP, "hosts": [MARKUP], "problems": [MARKUP], "stage_seconds": {MARKUP: 1}}
    ranks = [rank(0, stage=MARKUP, problem=MARKUP, stack=[MARKUP])]
    curve = loss([1, 2], title=MARKUP)
    page = show(account(curve, run=MARKUP, run_id=MARKUP, findings=[finding(**words)], ranks=ranks, **fields))

    assert page.locator("main").text_content().count(MARKUP) == 16
    assert (page.title(), page.locator("img, main script").count()) == (f"⚠ hang, rank 0 · {MARKUP} · otel_train", 0)
    check_layout(page, "markup")

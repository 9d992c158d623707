"""The status page of a real exporter and the HTML report of real records, in Chromium."""

import contextlib
import math
import re
import sys

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP, chart, check_layout, chromium, hover, peak, row, strokes, ticks, visit
from tests.support.system import ROOT, wait_for


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def records(tmp_path):
    return tmp_path / "records"


@pytest.fixture
def exporter(processes, records):
    return processes.serve("--linger=0", "--records", records)


@pytest.fixture
def page(browser, exporter):
    with visit(browser, exporter.url) as page:
        yield page


@pytest.fixture
def serve_again(processes, exporter, records):
    port = exporter.url.rpartition(":")[2]
    return lambda *options: processes.serve("--linger=0", "--records", records, *options, port=port)


@pytest.fixture
def open_report(browser, processes, records, tmp_path):
    def open_report(*runs):
        path = tmp_path / "report.html"
        processes.otel_train("report", *runs, "--html", path, env={"OTEL_TRAIN_RECORDS": records}).finish()
        return stack.enter_context(visit(browser, path.as_uri()))

    with contextlib.ExitStack() as stack:
        yield open_report


def launch_faulty_job(processes, *arguments, env=None):
    torchrun = (sys.executable, "-m", "otel_train.demo.torchrun", "--nproc-per-node=2")
    job = (ROOT / "tests/support/faulty_job.py", "--rank=1", *arguments)
    return processes.otel_train("run", "--name=gpt", "--", *torchrun, *job, env=env)


def train(run, steps, *, spike_at=None, floor=1.0):
    for step in range(1, steps + 1):
        run.step(500.0 if step == spike_at else floor + 30 / (10 + step), tokens=100, lr=1e-3 / step)


def expect_spike(figure, words, line=0):
    expect(ticks(figure, "y").last).to_have_text(re.compile("[45]00"))
    expect(hover(figure, *peak(figure, line))).to_contain_text(words)


def test_a_run_appears_and_its_row_and_charts_follow_it_without_a_reload(page, start_run):
    expect(page.get_by_role("status")).to_contain_text("No runs yet")
    run = start_run("gpt", run_id="7", total_steps=40)
    train(run, 10)

    cells = row(page, 0).locator("td")
    expect(cells).to_contain_text(["0", "running", "training", "10", "25%", "2.5", "tokens/s", "host"])
    expect(page.get_by_role("heading", level=2)).to_have_text("gpt 7")
    expect(page.get_by_role("status")).to_be_hidden()

    with run.stage("evaluating"):
        run.step(3.0)
    run.step(1.5, step=30, tokens=100, values={"reward": 0.5})
    expect(cells).to_contain_text(["30", "75%", "1.5"])
    for title in ("^Loss", "Evaluation loss", "Learning rate", "Tokens per second", "Host memory", "reward"):
        expect(page.locator("figure", has_text=re.compile(title)).locator(".curve[d^=M]")).to_have_count(1)
    assert page.title() == "otel_train"
    check_layout(page, "healthy")


def test_without_records_the_page_still_has_curves(browser, processes, start_run):
    with visit(browser, processes.serve("--linger=0", env={"OTEL_TRAIN_RECORDS": "off"}).url) as page:
        train(start_run(), 100, spike_at=40)

        expect_spike(chart(page, "Loss"), "500 step 40")


def test_a_hang_names_its_culprit_shows_who_waits_and_is_a_gap(page, processes):
    launch_faulty_job(processes, "hang-data", "--slowdown=0.1", "--at=60", env={"OTEL_TRAIN_STALL_LIMIT": 5})

    summary = page.locator(".finding.warning strong")
    expect(summary).to_contain_text(re.compile("has hung .* rank 1"), timeout=90_000)
    expect(page).to_have_title("⚠ hang, rank 1 · gpt · otel_train")
    expect(page.locator("tbody").first.locator(".badge")).to_have_text(["stalled", "at fault: hang"])
    expect(row(page, 0).locator(".badge")).to_have_text(["waiting"])
    expect(page.locator(".outcome")).to_have_text("hung")
    page.get_by_text("Stack of rank 1").click()

    summary.select_text()
    selected, problem = summary.text_content(), row(page, 1).locator(".problem")
    for _ in range(2):
        expect(problem).not_to_have_text(problem.text_content())
    assert page.evaluate("getSelection().toString()") == selected
    page.evaluate("getSelection().removeAllRanges()")
    expect(summary).not_to_have_text(selected)
    expect(page.locator("pre:visible")).to_contain_text("faulty_job.py")

    figure = chart(page, "Loss")
    expect(figure.locator(".incident-label")).to_have_text("hang")
    expect(hover(figure, figure.bounding_box()["width"] - 30)).to_have_text("No value here")
    check_layout(page, "hang")


def test_a_hang_that_the_job_came_out_of_stays_a_gap(page, processes):
    code = """
        run = Run("gpt")
        for step in range(60):
            run.step(3 - step / 30)
            pause() if step in (29, 59) else time.sleep(0.05)
    """
    job = processes.paused(code, env={"OTEL_TRAIN_STALL_LIMIT": 5})
    expect(page.locator(".outcome")).to_have_text("hung")
    job.go_on()

    expect(page.locator(".finding.over")).to_contain_text("the job has moved on")
    figure = chart(page, "Loss")
    before, after = wait_for(lambda: len(found := strokes(figure)) == 2 and found)
    expect(hover(figure, (before[-1][0] + after[0][0]) / 2)).to_have_text("No value here")
    check_layout(page, "hang-over")


def test_a_straggler_is_named_and_the_bars_show_its_data_and_the_waiting_of_the_other(page, processes):
    launch_faulty_job(processes, "slow-data", "--at=0", "--steps=40").finish()

    expect(page.locator(".finding strong")).to_contain_text("rank 1")
    expect(page.locator("tbody").first.locator(".badge")).to_have_text(["complete", "straggler"])
    expect(row(page, 0).locator(".badge")).to_have_text(["complete"])
    expect(row(page, 1).get_by_role("img")).to_have_accessible_name(re.compile(r"data [4-7]\d%"))
    expect(row(page, 0).get_by_role("img")).to_have_accessible_name(re.compile(r"waiting [4-7]\d%"))
    check_layout(page, "straggler")


def test_a_killed_rank_comes_first_and_so_does_its_run(page, processes, start_run):
    train(start_run("gpt", run_id="7", rank=0), 20)
    victim = processes.paused("run = Run('gpt', run_id='7', rank=1)\nfor i in range(20): run.step(4 - i / 9)\npause()")
    train(start_run("bert", run_id="8"), 20)
    expect(page.locator("tbody")).to_have_count(3)
    victim.stop()

    expect(page.locator("section").first.locator(".finding strong")).to_contain_text("rank 1 was killed")
    expect(page.locator("tbody").first.locator(".badge")).to_have_text(["killed", "at fault: failure"])
    expect(page.locator(".problem.bad")).to_contain_text("vanished")
    expect(page).to_have_title("⚠ failure, rank 1 · gpt · otel_train")
    expect(page.locator("#counts")).to_contain_text("1 in trouble")
    check_layout(page, "kill")


def test_a_nan_is_blamed_on_the_rank_that_had_it_first_and_marked_on_the_chart(page, start_run):
    for rank, onset in ((0, 51), (1, 50)):
        run = start_run("gpt", run_id="7", rank=rank)
        train(run, onset - 1)
        run.step(math.nan)

    expect(page.locator(".finding strong")).to_contain_text("loss at step 50 on rank 1")
    expect(page.locator('td[data-label="Rank"]')).to_have_text(["1", "0"])
    expect(page.locator("tbody .fault")).to_have_text(["at fault: loss not finite"])
    expect(row(page, 1).locator('[data-label="Loss"]')).to_have_text("NaN")
    figure = chart(page, "Loss")
    expect(figure.locator(".nonfinite-label")).to_be_visible()
    expect(hover(figure, figure.bounding_box()["width"] - 14)).to_contain_text("rank 1: not finite, step 50")
    check_layout(page, "nan")


def test_64_ranks_are_a_grid_and_a_band_and_leave_other_runs_their_charts(page, start_run):
    train(start_run("small", run_id="1"), 50)
    runs = [start_run("large", run_id="2", rank=rank) for rank in range(64)]
    faults = {(70, 17): 500.0, (100, 40): math.nan}
    for step in range(1, 101):
        for rank, run in enumerate(runs):
            run.step(faults.get((step, rank), rank / 50 + 30 / (10 + step)), tokens=100)

    large, small = (page.locator("section", has=page.get_by_role("heading", name=name)) for name in ("large", "small"))
    expect(large.locator(".states")).to_contain_text("64 running")
    expect(large.locator(".cell")).to_have_count(64)
    expect(large.locator(".cell.fault")).to_have_text("40")
    expect(large.locator(".controls")).to_contain_text("range of 64 ranks")
    figure = large.locator("figure").first
    expect(figure.locator(".band")).to_have_count(1)
    expect(figure.locator(".curve")).to_have_count(4)
    expect_spike(figure, "highest: 500 rank 17, step 70")
    assert strokes(small.locator("figure").first)

    large.get_by_role("button", name="rank 17:").click()
    expect(large.locator('td[data-label="Rank"]')).to_have_text(["40", "17"])
    check_layout(page, "64-ranks")


def test_the_page_says_how_old_it_is_without_its_exporter_and_the_next_one_has_the_curves(
    page, exporter, serve_again, start_run
):
    run = start_run()
    train(run, 100, spike_at=40)
    expect_spike(chart(page, "Loss"), "500 step 40")
    exporter.stop()

    expect(page.get_by_role("status")).to_contain_text(re.compile(r"does not answer. These numbers are \d+ s old"))
    expect(page).to_have_title("No contact · otel_train")
    expect_spike(chart(page, "Loss"), "500 step 40")
    check_layout(page, "exporter-gone")

    # These steps overwrite the journal, so that the spike can only come from the record.
    train(run, 20_000)
    serve_again()
    expect(page.get_by_role("status")).to_be_hidden()
    page.reload()
    expect(row(page, 0)).to_contain_text("20,100")
    expect_spike(chart(page, "Loss"), "500 step 40")
    check_layout(page, "exporter-restarted")


def test_an_ended_run_opens_on_a_click_and_has_a_report(page, exporter, serve_again, open_report, start_run, tmp_path):
    run = start_run("gpt", run_id="7")
    train(run, 100, spike_at=40)
    run.__exit__(ValueError, ValueError("bad batch"), None)
    expect(page.locator(".outcome")).to_have_text("failed")
    exporter.terminate()
    exporter.wait()
    serve_again("--dir", tmp_path / "empty")
    page.reload()

    expect(page.get_by_role("heading", level=2)).to_have_text(["Recorded runs", "gpt 7"])
    expect(page.locator(".first")).to_contain_text("raised ValueError: bad batch")
    expect(page.locator("figure")).to_have_count(0)
    assert page.title() == "otel_train"
    check_layout(page, "ended-closed")
    page.get_by_role("button", name="gpt 7").click()

    for name, view in (("ended-open", page), ("report", open_report())):
        expect(view.locator(".finding strong")).to_contain_text("raised ValueError: bad batch")
        expect(row(view, 0).locator(".badge").first).to_have_text("failed")
        expect_spike(chart(view, "Loss"), "500 step 40")
        check_layout(view, name)


def test_a_report_of_two_runs_draws_them_on_the_same_charts(page, exporter, open_report, start_run):
    with start_run("before", run_id="1") as run:
        train(run, 100)
    with start_run("after", run_id="2") as run:
        train(run, 60, floor=2.0)
        run.step(math.nan)
    expect(page.locator(".outcome")).to_have_text(["complete"] * 2)
    exporter.terminate()
    exporter.wait()
    report = open_report("before", "after")

    figure = chart(report, "Loss")
    expect(figure.locator(".curve")).to_have_count(2)
    assert len({line.get_attribute("stroke") for line in figure.locator(".curve").all()}) == 2
    expect(report.locator(".controls .legend > span")).to_have_text(["before 1", "after 2"])
    expect(report.locator(".run")).to_contain_text(["No findings", "loss at step 61"])
    expect(report.locator("tbody")).to_have_count(2)
    expect(hover(figure, 150)).to_contain_text(re.compile("before 1, rank 0: 1.*after 2, rank 0: 2"))
    check_layout(report, "report-of-two")
    report.get_by_role("button", name="By time since start").click()
    expect(ticks(figure, "x").first).to_have_text(re.compile(r"\d s"))


def test_six_runs_open_by_themselves_and_a_further_one_when_it_is_in_trouble(page, start_run):
    runs = {name: start_run(name, run_id="1") for name in "abcdefg"}
    closed = page.get_by_role("button", expanded=False).and_(page.locator("[aria-expanded]"))
    expect(page.locator("section")).to_have_count(7)
    expect(closed).to_have_count(1)
    runs[closed.text_content()[0]].step(math.nan)

    expect(page.locator("section").first.locator(".finding")).to_be_visible()
    expect(closed).to_have_count(0)


def test_gpu_memory_is_shown_where_there_is_some(page, start_run, use_fake_torch):
    use_fake_torch().cuda.set_device(0).use(2**31)
    start_run().step(1.0)

    expect(row(page, 0)).to_contain_text("GPU peak 2.0 GiB of 74.5 GiB")
    expect(page.locator("figure", has_text="GPU memory").locator(".curve")).to_have_count(1)


def test_names_and_messages_stay_text(page, start_run):
    run = start_run(MARKUP, run_id=MARKUP)
    run.stage(MARKUP)
    run.__exit__(ValueError, ValueError(MARKUP), None)

    expect(page.locator(".problem")).to_have_text(f"exception: ValueError: {MARKUP}")
    expect(page.locator(".finding")).to_contain_text(f"raised ValueError: {MARKUP}")
    expect(page.get_by_role("heading", level=2)).to_have_text(f"{MARKUP} {MARKUP}")
    expect(page.locator('[data-label="Stage"]')).to_have_text(MARKUP)
    assert MARKUP in page.title()
    assert page.locator("img, main script").count() == 0


def test_the_page_works_behind_a_token_that_is_given_in_its_address(browser, processes, start_run, tmp_path):
    (tmp_path / "token").write_text("sesame")
    url = processes.serve("--linger=0", "--token-file", tmp_path / "token").url
    start_run().step(2.5)
    with contextlib.closing(browser.new_page()) as page:
        page.goto(url.replace("//", "//me:sesame@"))

        expect(row(page, 0)).to_contain_text("2.5")

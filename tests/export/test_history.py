import math

from otel_train.export.history import MAX_POINTS, MAX_RANKS, History


def test_a_long_run_is_thinned_but_keeps_its_start_its_end_and_its_one_nan(run, clock, scanner):
    history, start = History(), clock.wall()
    for step in range(1500):
        run.step(math.nan if step == 701 else float(step))
        history.record(scanner.scan())
        clock.advance(5)

    (curves,) = history.as_json()
    assert MAX_POINTS / 2 <= len(curves["time"]) <= MAX_POINTS
    assert (curves["time"][0], curves["loss"][0], curves["loss"][-1]) == (start, 0, 1499)
    assert abs(curves["loss"][curves["nonfinite_losses"].index(1) - 1] - 701) < 10


def test_an_ended_ranks_curves_stop_where_it_ended(run, clock, scanner):
    history, end = History(), clock.wall()
    run.step(1.0)
    run.close()
    for _ in range(3):
        clock.advance(5)
        history.record(scanner.scan())

    assert history.as_json()[0]["time"] == (end,)


def test_running_ranks_get_curves_before_ended_ones(start_run, clock, scanner):
    for rank in range(MAX_RANKS):
        start_run(run_id="a", rank=rank).close()
    start_run(run_id="b")
    clock.advance(1)
    history = History()
    history.record(scanner.scan())

    run_ids = [curves["run_id"] for curves in history.as_json()]
    assert (len(run_ids), run_ids[-1]) == (MAX_RANKS, "b")

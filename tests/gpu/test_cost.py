"""What the launcher costs a job whose pace the host sets. The figure goes into the table, and fails nothing."""

import statistics


def turn(job):
    job.process.go_on()
    return float(job.process.line())


def test_the_launcher_adds_no_sync_to_a_launch_bound_step(start, scrape, on_gpu, measured):
    pairs, turns, layers, steps = (6, 60, 12, 3) if on_gpu else (1, 3, 1, 1)
    jobs = [start("launch_bound", layers, steps, launched=n % 2, timeout=150) for n in range(2 * pairs)]
    for job in jobs:
        job.process.go_on()
    for job in jobs:
        job.process.line()
    rounds = []
    for number in range(turns):
        seconds = {job: turn(job) for job in jobs[number % len(jobs) :] + jobs[: number % len(jobs)]}
        rounds.append([seconds[job] / statistics.median(seconds.values()) for job in jobs])
    for job in jobs:
        job.finish()

    paces = [statistics.median(column) for column in zip(*rounds, strict=True)]
    slowdown = statistics.mean(paces[1::2]) / statistics.mean(paces[::2]) - 1
    error = (sum(statistics.pvariance(side) / max(pairs - 1, 1) for side in (paces[::2], paces[1::2]))) ** 0.5
    step = statistics.median(seconds.values())
    verdict = f"The target of 1% is {'met' if slowdown < 0.01 else 'MISSED'}."
    measured(f"A step of {step * 1000:.1f} ms is {slowdown:+.2%} slower (standard error {error:.2%}). {verdict}")
    metrics = scrape()
    assert metrics.summary("steps_total")["steps_total"] == pairs * (1 + turns) * steps
    assert len(metrics.select("training_gradient_norm")) == len(metrics.select("training_loss")) == pairs
    assert not any(sample.value for sample in metrics.select("otel_train_values_dropped_total"))

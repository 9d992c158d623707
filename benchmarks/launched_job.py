"""The slowdown of a real job with steps of about 50 ms under `otel-train run`, scraped, and the noise of measuring it.

Two copies of the job take turns of a few steps: one launched and one not, and for the noise, two that are not.
"""

import os
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

from tests.support.metrics import Metrics
from tests.support.system import Processes

PAIRS, TURNS, STEPS = 16, 40, 2
# Or glibc gives each tensor back to the kernel in some processes and not in others, which changes a step by a tenth.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": 2**25, "MALLOC_TRIM_THRESHOLD_": 2**30}
JOB = f"""
    import torch
    from otel_train.demo.model import TinyTransformer
    torch.set_num_threads(1)
    torch.manual_seed(0)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    model = TinyTransformer()
    optimizer = torch.optim.AdamW(model.parameters())
    rows = [{{"input_ids": ids, "attention_mask": torch.ones(65)}} for ids in torch.randint(256, (32, 65))]
    batches = iter(torch.utils.data.DataLoader(rows * 10_000, 32))
    for _ in sys.stdin:
        began = time.perf_counter()
        for _ in range({STEPS}):
            ids = next(batches)["input_ids"]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        print((time.perf_counter() - began) / {STEPS}, flush=True)
"""


def turn(job):
    job.go_on()
    return float(job.line())


def compare(processes, env):
    """The ratios of a launched and of a plain copy to another plain one, and that one's seconds for a step."""
    launched = processes.launch(JOB, "--linger=0", env={**env, **KEEP_MEMORY})
    jobs = [launched, *(processes.python(JOB, KEEP_MEMORY) for _ in range(2))]
    seconds = {job: [] for job in jobs}
    for number in range(5 + TURNS):
        for job in jobs[number % 3 :] + jobs[: number % 3]:
            seconds[job].append(turn(job))
    for job in jobs:
        job.finish()
    launched, twin, plain = (times[5:] for times in seconds.values())
    ratios = [statistics.median(a / b for a, b in zip(times, plain, strict=True)) for times in (launched, twin)]
    return *ratios, statistics.median(plain)


def keep_scraping(url):
    while True:
        time.sleep(15)
        Metrics.fetch(url)


def main():
    with tempfile.TemporaryDirectory() as folder:
        processes, env = Processes(Path(folder)), {"OTEL_TRAIN_DIR": os.path.join(folder, "state")}
        try:
            exporter = processes.serve(env=env)
            threading.Thread(target=keep_scraping, args=(exporter.url,), daemon=True).start()
            launched, twin, seconds = zip(*(compare(processes, env) for _ in range(PAIRS)), strict=True)
            recorded = Metrics.fetch(exporter.url).summary("steps_total")["steps_total"]
        finally:
            processes.end_all()
    if recorded != PAIRS * (5 + TURNS) * STEPS:
        sys.exit(f"The launched jobs recorded {recorded} steps.")
    print(f"A job with steps of {statistics.median(seconds) * 1000:.0f} ms, in wall time, beside a plain copy:")
    for name, ratios in (("under otel-train run", launched), ("another plain copy", twin)):
        print(f"  {name}: {statistics.mean(ratios) - 1:+.2%}, standard deviation {statistics.stdev(ratios):.2%}")


if __name__ == "__main__":
    main()

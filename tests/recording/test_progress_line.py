import logging
import math
import re


def lines(caplog):
    return [re.sub(r" host_memory=[\d.]+GiB$", "", message) for message in caplog.messages]


def test_each_line_averages_the_steps_since_the_last(start_run, clock, caplog):
    run = start_run(print_every=3)
    for loss in (9, 8, 7, 3, 2, 1, 0):
        clock.advance(0.5)
        run.step(loss, epoch=1, lr=1e-4, tokens={"source": 1000}, samples=2)

    rest = "lr=0.0001 step_time=500ms steps/s=2 samples/s=4 source_tokens/s=2000"
    assert lines(caplog) == [f"rank=0 epoch=1 step=3 loss=8 {rest}", f"rank=0 epoch=1 step=6 loss=2 {rest}"]
    assert all("host_memory=" in message for message in caplog.messages)


def test_a_line_shows_nan_and_gpu_memory_and_omits_the_unknown(start_run, use_fake_torch, caplog):
    use_fake_torch().cuda.set_device(0).use(2**30, 3 * 2**30)
    start_run(print_every=1).step(math.nan)

    memory = "gpu_memory=1.00GiB gpu_peak=1.00GiB gpu_cache=3.00GiB gpu_cache_peak=3.00GiB"
    assert f"rank=0 step=1 loss=nan {memory}" in lines(caplog)


def test_lines_come_when_the_step_number_passes_a_multiple(start_run, caplog):
    run = start_run(print_every=10)
    for step in (1003, 1007, 1011, 1015, 1019, 1023):
        run.step(step=step)

    assert [re.search(r"step=(\d+)", line)[1] for line in lines(caplog)] == ["1011", "1023"]


def test_nothing_is_printed_by_default(run, caplog, capsys):
    caplog.set_level(logging.DEBUG)
    run.step(1.0)

    assert (caplog.messages, *capsys.readouterr()) == ([], "", "")


def test_lines_go_to_stderr_until_logging_sends_them_to_a_file(processes, tmp_path):
    job = processes.python("""
        import logging
        run = Run(print_every=1)
        run.step(1.0)
        logging.basicConfig(filename="train.log")
        run.step(2.0)
    """)

    assert job.finish() == ""
    assert re.findall(r"step=\d", job.log) == ["step=1"]
    assert re.findall(r"step=\d", (tmp_path / "train.log").read_text()) == ["step=2"]

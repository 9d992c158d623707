import math
import random

import pytest

from tests.support.log_fuzzing import assert_reads, damaged


def test_damaged_logs_crash_nothing(tmp_path):
    for seed in range(150):
        assert_reads(tmp_path, *damaged(seed))


@pytest.mark.parametrize("seed", range(40))
def test_numbers_come_back_whatever_the_style_of_the_line(dump, seed):
    chance = random.Random(seed)
    prefix = chance.choice(
        ["", "[rank0]: ", " 0: ", "2026-01-02 03:04:05,678 INFO ", "\x1b[32mINFO\x1b[0m train.py:7 - "]
    )
    between, sign = chance.choice([", ", " ", " | ", "; ", "\t", " - "]), chance.choice([": ", "=", " = ", ":", ":   "])
    wrapper = chance.choice(["{}", "'{}'", "tensor({})", "np.float64({})", "[{}]", "\x1b[1m{}\x1b[0m"])
    style = chance.choice(["", ".17e", ".17G"])
    text, nonfinite = "", 0
    for step in range(1000, 1010):
        loss = chance.choice([chance.gauss(0, 10 ** chance.randrange(-6, 6))] * 3 + [math.nan, math.inf, -math.inf])
        numbers = {"loss": loss, "lr": chance.random(), "F1": chance.random()}
        fields = [f"{key}{sign}{wrapper.format(format(number, style))}" for key, number in numbers.items()]
        fields.append(f"step{sign}{step:{chance.choice([',', ''])}}")
        text += prefix + between.join(chance.sample(fields, 4)) + chance.choice(["\n", "\r\n", "\r"])
        nonfinite += not math.isfinite(loss)

    expected = {"step": step, "loss": "nan" if math.isnan(loss) else loss, "nonfinite_losses_total": nonfinite}
    expected |= {"learning_rate": numbers["lr"], "value name=F1": numbers["F1"], "steps_total": 10}
    assert dump(text).summary(*expected) == expected, text

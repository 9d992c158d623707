import json
import math
import random
import re
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parent / "samples"
CASES = {case["file"]: case["expect"] for case in json.loads((SAMPLES / "expected.json").read_text())}
TEXTS = [name for name in CASES if name.endswith((".log", ".csv", ".json", ".jsonl"))]


def disagreements(metrics, expected):
    found = {}
    for selector, wanted in expected.items():
        words = re.sub(r"[{},]", " ", selector.removeprefix("training_"))
        (value,) = metrics.summary(words).values()
        wanted = math.inf if wanted == "inf" else wanted
        if isinstance(wanted, (int, float)) and isinstance(value, float):
            # Logs round: losses to as few as three decimals, the rest to four digits or six decimals.
            slack = min(6e-4 if "loss" in selector else 6e-7, abs(wanted) / 2)
            agrees = (
                value == wanted
                if isinstance(wanted, int) and wanted < 2**24
                else math.isclose(value, wanted, rel_tol=1e-3, abs_tol=slack)
            )
        else:
            agrees = value == 1 if wanted == ">0" else value == wanted
        if not agrees:
            found[selector] = value
    return found


@pytest.mark.parametrize("name", CASES)
def test_a_sample_gives_its_answers(dump, name):
    metrics = dump(SAMPLES / name)

    assert (metrics.all_read, disagreements(metrics, CASES[name])) == (True, {})


def as_crlf(data):
    return re.sub(rb"(?<!\r)\n", b"\r\n", data)


SAVED_AS = {
    "CRLF": as_crlf,
    "a BOM": lambda data: b"\xef\xbb\xbf" + data,
    "UTF-16": lambda data: as_crlf(data).decode().encode("utf-16"),
    "big-endian UTF-16": lambda data: ("\ufeff" + data.decode()).encode("utf-16-be"),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_every_text_gives_the_same_however_it_was_saved(dump, save):
    for name in TEXTS:
        metrics = dump(save((SAMPLES / name).read_bytes()), name=Path(name).name)
        assert disagreements(metrics, CASES[name]) == {}, name


@pytest.mark.parametrize("name", [name for name in CASES if not name.endswith(".json")])
def test_a_sample_gives_the_same_in_any_pieces_and_across_restarts(following, name):
    data, chance = (SAMPLES / name).read_bytes(), random.Random(name)
    data += b"\n" * name.endswith(".log")
    place = "/".join(Path(name).parts[-2:])
    following.start("**")
    cuts = sorted(chance.sample(range(1, len(data)), 12))
    for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
        following.write(data[start:end], place)
        following.start("**") if chance.random() < 0.3 else following.after(0.1)

    following.after()
    assert disagreements(following.after(4), CASES[name]) == {}


FINISHED = ["funasr/ds.log", "funasr/trainer.log", "keras/verbose1.log", "keras/verbose2.log", "opennmt_tf/train.log"]
FINISHED += ["paddlespeech/ernie.log", "sentencepiece/bpe.log", "sentencepiece/unigram020.log", "transformers/v4.log"]


@pytest.mark.parametrize("name", FINISHED)
def test_a_whole_log_has_finished_and_its_first_part_has_not(dump, name):
    lines = (SAMPLES / "captured" / name).read_bytes().split(b"\n")
    with_steps = [n for n, line in enumerate(lines) if re.search(rb"[Ll]oss(_avg_rank)?'?(:| =) |obj=|freq=", line)]
    first_part = b"\n".join(lines[: with_steps[len(with_steps) // 2] + 1])

    for text, outcome in ((b"\n".join(lines), "complete"), (first_part, "running")):
        metrics = dump(text)
        assert {one.labels["state"] for one in metrics.select("training_rank_state") if one.value} == {outcome}
        assert metrics.summary("restarts_total") == {"restarts_total": 0}


def test_funasr_gives_every_figure_of_its_line(dump):
    values = dump(SAMPLES / "reported/funasr-val-lr-zero.log").by("name", "training_value", phase="train")

    assert values == {
        "data_slice": 0,
        "step_in_slice": 212,
        "step_in_epoch": 212,
        "loss_avg_slice": 12.906,
        "ppl_avg_slice": 4.027e05,
        "acc_avg_slice": 0,
        "loss_ctc": 11.431,
        "loss_rich": 0.051,
        "loss": 11.482,
        "acc_rich": 0.962,
        "data_load": 0.002,
        "forward_time": 0.171,
        "backward_time": 0.194,
        "optim_time": 0.046,
        "total_time": 0.415,
    }


def test_opennmt_gives_its_rate_and_scores_and_its_events_count_no_second_time(dump):
    folder = SAMPLES / "captured/opennmt_tf"
    metrics = dump(folder / "train.log", *folder.glob("train/**/events*"), run_id="a")

    expected = {"steps_per_second": 112.01, "value phase=eval name=bleu": 33.217261, "steps_total phase=train": 20}
    assert metrics.summary(*expected) == expected


def test_a_pipelines_progress_and_events_are_one_run(dump):
    metrics = dump(*SAMPLES.glob("captured/sentencepiece/monitor/**/*.*"))

    assert metrics.state(run="monitor") == "complete"
    assert metrics.value("training_value", name="corpus/train/mean_tokens_per_sentence") == pytest.approx(
        9.72, abs=0.01
    )
    assert metrics.value("training_loss") == pytest.approx(6.76, abs=0.01)

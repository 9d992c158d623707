"""Kinds of lines that are easy to misread, in the style of real trainers and with invented numbers."""

import re
import sys
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parent / "samples"
GIB = 2**30
LOSS, EVAL, LR, NANS = "loss phase=train", "loss phase=eval", "learning_rate", "nonfinite_losses_total"
EPOCH_5 = "Epoch 5/10 loss: 0.5 val_loss: 0.75\n"
UNCHANGED = {LOSS: 0.5, EVAL: 0.75, "epoch": 5, "progress_ratio": 0.4}
STEP_9 = "step 9 loss 1\n"
NCCL = "[E ProcessGroupNCCL.cpp:489] "

CASES = {
    "a rank without a space": ("INFO [rank3] step 1 loss nan", {f"{NANS} rank=3": 1}),
    "a GPU for a rank": (
        "[GPU1] Epoch 2 | Loss: 0.5\n[GPU 2] Epoch 2 | Loss: 1",
        {"loss rank=1": 0.5, "loss rank=2": 1},
    ),
    "a counter that is no rank": ("(3/10) loss: 0.5", {"loss rank=0": 0.5}),
    "LoRA's rank": ("lora rank: 8, step: 1, loss: 0.5", {"loss rank=0": 0.5}),
    "other spellings of NaN": (
        "step 1 loss: infxxx\nstep 2 loss: -nan(ind)\nstep 3 loss: 1.#INF00\nstep 4 loss: -1.#IND",
        {NANS: 4},
    ),
    "a loss that is no number": ("step 1 loss: 0.5\nstep 2 loss: ******", {LOSS: None, "step": 2}),
    "a step with no loss": ("step 1 loss: 0.5\nstep 2 lr: 0.1 loss: None", {LOSS: 0.5, "step": 2}),
    "a loss in camel case": ("step 1 CTCLoss: nan", {NANS: 1}),
    "a cross-entropy beside the loss": ("step 1 xent: 2 loss: 3", {LOSS: 3, "value name=xent": 2}),
    "only parts of the loss": ("step=1 g_loss=nan d_loss=nan", {NANS: 1, LOSS: None}),
    "a critic's norm": ("step:1 - actor/grad_norm:0.5 - critic/grad_norm:nan", {"nonfinite_gradients_total": 1}),
    "a layer's norm": ("step=1 loss=1 layer3/grad_norm=7", {"gradient_norm": None}),
    "memory with a unit in its key": (
        "{'loss': 1, 'memory/max_allocated (GiB)': 2, 'peak_memory_reserved_mb': 3072, 'system/max_memory_gb': 9}",
        {"gpu_memory_allocated_peak_bytes": 2 * GIB, "gpu_memory_reserved_peak_bytes": 3 * GIB},
    ),
    "timm": ("Train: 3 [ 100/1251 (  8%)]  Loss: 4.25 (4.5)  LR: 1.000e-03", {"epoch": 3, "step": 100, LOSS: 4.25}),
    "Swin": ("Train: [3/300][10/1251]\teta 0:10:00 lr 0.001\tloss 4.5 (4.7)", {"epoch": 3, "step": 10}),
    "PyTorch's tutorial": ("[2,  4000] loss: 1.25", {"epoch": 2, "step": 4000}),
    "mmengine by iterations": ("Iter(train) [  50/1000]  lr: 0.01  loss: 1.5", {"progress_ratio": 0.05}),
    "MetricLogger": (
        "Epoch: [2]  [ 10/500]  eta: 0:10:00  lr: 0.1  loss: 1.5 (1.7)  time: 0.25  data: 0.01  max mem: 2048\n"
        "Test:  [ 0/50]  eta: 0:00:10  loss: 0.5 (0.5)  time: 0.1",
        {"epoch": 2, "step": 10, LOSS: 1.5, "loss phase=test": 0.5, "gpu_memory_allocated_peak_bytes": 2 * GIB},
    ),
    "Informer's word for validation": ("Epoch: 1 | Train Loss: 0.5 Vali Loss: 0.75", {LOSS: 0.5, EVAL: 0.75}),
    "an unknown word where train stood": (
        "TRAIN epoch 1 batch 90 loss 0.5\nPROBE epoch 1 batch 2 loss 0.75",
        {LOSS: 0.5, "step": 90, "loss phase=probe": 0.75},
    ),
    "a watchdog that ends the process": (
        f"{STEP_9}{NCCL}[Rank 1] Some NCCL operations have failed or timed out. Due to the asynchronous nature",
        {"failures_total rank=1 reason=exception": 1, "failures_total": 1},
    ),
    "a watchdog's process group": (
        f"{STEP_9}{NCCL}[PG ID 0 PG GUID 0(default_pg) Rank 3] Process group watchdog thread terminated with "
        "exception: CUDA error: uncorrectable ECC error encountered",
        {"failures_total rank=3 reason=hardware": 1, "failures_total": 1},
    ),
    "steps past the total": (
        "step 10/10 loss 1\nstep 11/10 loss 1",
        {"rank_state state=running": 1, "progress_ratio": None, "restarts_total": 0},
    ),
    "epochs past the total": ("Epoch 11/10 loss 1\nEpoch 12/10 loss 1", {"rank_state state=running": 1}),
    "a block for each rank": (
        "[rank0]: Step 5\n[rank1]: Step 6\n[rank0]:   lr: 0.1\n[rank1]:   loss: nan\n[rank0]:   loss: 0.5\n"
        "[rank0]:   z_loss: 9\n[rank0]:   aux_loss: 8",
        {"loss rank=0": 0.5, "step rank=1": 6, "learning_rate rank=0": 0.1, NANS: 1, "steps_total": 2},
    ),
    "a block with no indent": ("Step 5\n-----\nloss: 0.5\nlr: 0.1", {"step": 5, LOSS: 0.5, LR: 0.1}),
    "a heartbeat after a block": ("Step 5\nloss: 0.5\nalive: 1\nalive: 2\nlr: 9", {LOSS: 0.5, LR: None}),
    "a block of validation": (
        "Epoch 2/4\n  loss: 0.5\nValidation results:\n  loss: 0.75\n  acc: 0.9",
        {LOSS: 0.5, EVAL: 0.75, "epoch": 2, "value phase=eval name=acc": 0.9},
    ),
    "a block of settings": ("step: 500\n  lr: 0.5\nstep 1 loss 2", {"step": 1, LR: None, "restarts_total": 0}),
    "fastai's table": (
        "epoch     train_loss  valid_loss  accuracy  time\n0   0.9  0.8  0.5  00:05\n1   0.5  0.75  0.9  00:05\n7 8",
        {LOSS: 0.5, EVAL: 0.75, "epoch": 1, "steps_total phase=train": 2},
    ),
    "a table with borders": (
        "[rank1]: │ Step │ Training Loss │ LR │\n[rank1]: │ 500 │ nan │ 1e-4 │",
        {"step rank=1": 500, NANS: 1, LR: 1e-4},
    ),
    "JSON behind a logger": (
        'INFO | train_inner | {"step": 4, "loss": "7.5", "text": "lr=5", "optim": {"grad_norm": 2}}',
        {"step": 4, LOSS: 7.5, LR: None, "gradient_norm": 2},
    ),
    "a structured logger": ('{"level": "info", "rank": 2, "message": "step 4 loss 0.5"}', {"loss rank=2": 0.5}),
    "prose in a dictionary": ("{'step': 4, 'loss': 1, 'prompt': 'epoch 9, lr=5'}", {"epoch": None, LR: None}),
    "durations": (
        "step 1 | loss 2 | time: 55m 21s | eta: 1 day, 4:10:22 | left 1h30m | took: 2.5 hours | seen: 5m",
        {"value name=time": 3321, "value name=eta": 101422, "value name=left": 5400, "value name=took": 9000}
        | {"value name=seen": None, "value name=m": None},
    ),
    "the best loss and its epoch": (EPOCH_5 + "best val_loss: 0.3000 (epoch 2)", UNCHANGED),
    "the best loss at an epoch": (EPOCH_5 + "Best val loss: 0.3 at epoch 1", UNCHANGED),
    "the best epoch and its loss": (EPOCH_5 + "Best epoch: 2, train loss: 0.1, val loss: 0.3", UNCHANGED),
    "the previous loss": (EPOCH_5 + "Previous val_loss: 0.9 (epoch 4)", UNCHANGED),
    "ESPnet's rank": ("[node-a:2/4] (trainer:737) INFO: 3epoch:train:1-100batch: loss=4.0", {"loss rank=2": 4}),
    "a child of Lightning": (
        STEP_9 + "[rank: 1] Child process with PID 123 terminated with code -9. Forcefully terminating all others",
        {"failures_total rank=1 reason=killed": 1},
    ),
    "the best loss as a key": (EPOCH_5 + "best_val_loss=0.3 (epoch 2)", UNCHANGED),
    "the best loss within a line": (
        "Epoch 5/10 loss: 0.5 | best val_loss: 0.3 at epoch 2 | val_loss: 0.75",
        UNCHANGED,
    ),
    "a count of right answers": (
        "Test set: Average loss: 0.04, Accuracy: 9870/10000 (99%)\nepoch 1 loss: 1 acc: 45/50",
        {"loss phase=test": 0.04, "value name=Accuracy": 99, "value name=acc": None},
    ),
    "a phase inside the loss's name": (
        "Training epoch 0, iteration 2/999 | lr: 4e-07 | reduced_train_loss: 3\nepoch 1: avg_val_loss=nan",
        {LOSS: 3, f"{NANS} phase=eval": 1},
    ),
    "phases in camel case": ("Epoch 3 TrainLoss: 0.5 ValLoss: 0.75", {LOSS: 0.5, EVAL: 0.75}),
    "two phases behind one loss": ("LOSS train 0.5 valid 0.75", {LOSS: 0.5, EVAL: 0.75}),
    "parts that begin with loss": ("[0/25][100/1583]\tLoss_D: nan\tLoss_G: nan", {NANS: 1, LOSS: None, "step": 100}),
    "one vague part": ("[epoch: 0, iter: 200, lr:(2e-04,)] l_pix: nan", {NANS: 1, LOSS: None}),
    "a loss scale that overflows": ("step 1 lr: 0.1 loss_scale: inf", {NANS: 0}),
    "a NaN told in words": (
        f"{STEP_9}WARNING: NaN loss detected at step 10, skipping batch\nstep 11 loss 1",
        {NANS: 1, "first_nonfinite_step": 10, "step": 11},
    ),
    "a NaN that is told before and after it is printed": (
        f"{STEP_9}Detected NaN loss\nstep 10 loss nan\nstep 11 loss 1\nstep 12 loss nan\nNaN loss detected!",
        {NANS: 2},
    ),
    "words that deny a NaN": (
        f"{STEP_9}No NaN loss detected\nBatches with NaN loss detected: 0\nPassed: no NaN or Inf detected in loss\n"
        "Training will stop if NaN loss detected",
        {NANS: 0},
    ),
    "a warning that ends training": (f"{STEP_9}WARNING: non-finite loss, ending training  tensor([nan])", {NANS: 1}),
    "a counter between the loss and its value": (
        "Training loss (for one batch) at step 200: 2.5\nValidation loss after epoch 1: nan\nBest loss at step 7: 0.1",
        {LOSS: 2.5, "step": 200, f"{NANS} phase=eval": 1},
    ),
    "Tacotron 2": (
        "Train loss 12 4.5 Grad Norm 2.5 2.10s/it\nValidation loss 12:  5.5",
        {LOSS: 4.5, "step": 12, EVAL: 5.5, "gradient_norm": 2.5},
    ),
    "numbered losses": ("Epoch 1 loss 1: 0.5 loss 2: nan\nEpoch 2 loss1: nan lossD: 2", {LOSS: None, NANS: 2}),
    "a list of losses": ("Losses: [2.5, 9.1, nan], step: 400, lr: 9.9e-05", {LOSS: None, NANS: 1, "step": 400}),
    "a total in thousands": ("step 900/10k | loss 2", {"step": 900, "progress_ratio": 0.09}),
    "a step and a total in thousands": ("step 1.5k/10k | loss 2", {"step": 1500, "progress_ratio": 0.15}),
    "results behind a logger's prefix": (
        f"{STEP_9}01/01/2021 10:00:10 - INFO - __main__ -   ***** Eval results *****\n"
        "01/01/2021 10:00:10 - INFO - __main__ -     loss = 0.5\nloss = 0.75",
        {LOSS: 0.75, EVAL: 0.5},
    ),
    "a loss after an evaluation has begun": (
        f"{STEP_9}Running validation...\nloss = 0.5, acc = 0.8",
        {LOSS: 1, EVAL: 0.5},
    ),
    "a box with sorted names": ("| loss | 2 |\n| step | 10 |\n---\n| loss | 1 |\n| step | 20 |", {LOSS: 1, "step": 20}),
    "Hydra's overrides": (f"{STEP_9}Error executing job with overrides: ['optim.lr=0.5', 'model.loss=3']", {LR: None}),
    "a batch's time": ("Epoch 1 | Batch (t): 1.000, 244.7/s/gpu LR: 0.01 | loss 0.5", {"step": None, LR: 0.01}),
    "a share of an epoch beside the step": (
        '{"epoch": 1, "update": 0.182, "loss": "9.5", "num_updates": "200"}',
        {"step": 200},
    ),
    "a step with its total in JSON": ('{"loss": 1, "global_step/max_steps": "5/100"}', {"progress_ratio": 0.05}),
    "thousands and millions": (
        "step 1.1K | loss: 1 | consumed_tokens: 2.5M",
        {"step": 1100, "value name=consumed_tokens": 2.5e6},
    ),
    "a printed sample": (f"{STEP_9}[response] Step 1: cost = 50. Step 2: loss = 20.", {LOSS: 1, "step": 9}),
    "a mean rank": (f"{STEP_9}Valid epoch 1 | loss: 0.5 | mean rank: 231", {f"{EVAL} rank=0": 0.5}),
    "a heading for the test error": (
        "loss: 2.5  [ 64/60000]\nTest Error: \n Accuracy: 45.1%, Avg loss: 2.25",
        {LOSS: 2.5, "loss phase=test": 2.25},
    ),
    "an indented heading": (
        "   --> STEP: 50/406 -- GLOBAL_STEP: 456\n     | > loss: nan  (nan)\n     | > current_lr: 0.1",
        {NANS: 1, LR: 0.1},
    ),
    "a block with only parts of the loss": (
        "    Learning iteration 10/100\n\n  Computation: 9000 steps/s\n  Value loss: nan\n  Surrogate loss: nan",
        {NANS: 1, LOSS: None, "step": 10, "steps_per_second": None},
    ),
    "a box of names and numbers": (
        "-----\n| time/ |  |\n|   iterations | 3 |\n|   total_timesteps | 6144 |\n| train/  |    |\n"
        "|   entropy_loss | -0.5 |\n|   learning_rate | 0.0003 |\n|   loss | 7 |\n|   value_loss | 50 |\n-----",
        {LOSS: 7, "step": 6144, LR: 3e-4},
    ),
    "a box whose loss and parts are all NaN": (
        "| total_timesteps | 64 |\n| entropy_loss | nan |\n| loss | nan |\n| value_loss | nan |",
        {NANS: 1},
    ),
    "an error measure where there is no loss": (
        "Epoch 1 mse: 0.5 mae: 0.25\nEpoch 2 mse: nan mae: nan",
        {NANS: 1, LOSS: None, "epoch": 2},
    ),
    "an error measure beside a loss": (
        "step 1 loss: 0.5 rmse: nan\nstep 1 rmse: nan\nstep 2 loss: 0.25",
        {NANS: 0, LOSS: 0.25, "step": 2, "restarts_total": 0},
    ),
    "a table of error measures": ("epoch,train_rmse,val_rmse\n1,0.5,0.75\n2,nan,0.75", {NANS: 1, LOSS: None}),
    "Informer's length of an epoch": (
        "\titers: 200, epoch: 2 | loss: 0.25\nEpoch: 2, Steps: 266 | Train Loss: 0.5 Vali Loss: 0.75",
        {"step": 200, EVAL: 0.75},
    ),
    "the updates of an average of the weights": (f"{STEP_9}EMA update 5 loss: 0.5", {"step": 9}),
    "a finding that our launcher printed": (
        f"{STEP_9}otel-train: warning: a had a NaN or infinite loss at step 4 on rank 0: it was in a weight\n"
        "  The gradient norm was 50 at step 3, and the loss 7.\notel-train: over: it took no step since step 2",
        {"step": 9, LOSS: 1, NANS: 0, "gradient_norm": None},
    ),
    "indented steps after a line of ours": (
        "otel-train: the status page is at http://127.0.0.1:9464/\n  step 1 loss nan\n  step 2 loss 3.",
        {"step": 2, NANS: 1, "steps_total": 2},
    ),
    "TensorFlow's object detection": (
        "Step 100 per-step time 0.5s\nINFO:tensorflow:{'Loss/classification_loss': 0.5,\n"
        " 'Loss/localization_loss': 0.25,\n 'Loss/total_loss': 0.75,\n 'learning_rate': 0.03}",
        {"step": 100, LOSS: 0.75, LR: 0.03, "steps_total": 1},
    ),
    "a dict for each rank": (
        "[rank0]: {'a_loss': tensor(nan),\n[rank1]: {'a_loss': 1.0,\n[rank0]:  'loss': tensor(nan, device='cuda:0'),\n"
        "[rank1]:  'loss': 2.0,\n[rank1]:  'step': 8}\n[rank0]:  'step': 7}",
        {f"{NANS} rank=0": 1, "step rank=0": 7, "loss rank=1": 2, "step rank=1": 8, "steps_total": 2},
    ),
    "a dict of a loss's parts": (f"{STEP_9}{{'d_loss': 0.5,\n 'g_loss': nan}}", {NANS: 1}),
    "a configuration of numbers": (f"{STEP_9}{{'lr': 0.1,\n 'max_steps': 50,\n 'step': 50}}", {"step": 9, LR: None}),
    "a dict that is cut short": ("{'loss': nan,\nstep 2 loss 1", {NANS: 1, "step": 2, LOSS: 1}),
    "a printed configuration": (
        f"{STEP_9}{{'batch': 8,\n 'lr': 0.1,\n 'model': 'gpt',\n 'steps': 500}}",
        {"step": 9, LR: None},
    ),
    "Marian": (
        "Ep. 1 : Up. 2000 : Sen. 430,123 : Cost 6.5 : gNorm 1.5 : L.r. 3.75e-05",
        {"epoch": 1, "step": 2000, LOSS: 6.5, LR: 3.75e-5},
    ),
}


@pytest.mark.parametrize(("text", "expected"), CASES.values(), ids=CASES)
def test_a_line_gives_its_numbers(dump, text, expected):
    assert dump(text + "\n").summary(*expected) == pytest.approx(expected)


def test_a_loss_that_is_no_number_is_named_and_counted(dump, warnings):
    metrics = dump("step=1 loss=0.5\nstep=2 loss=overflow\n")

    assert metrics.value("otel_train_log_lines_total", outcome="damaged") == 1
    assert "not numbers" in warnings()[0]


def test_a_progress_file_ends_the_run_however_its_stage_is_spelled(dump):
    metrics = dump('{"stage": " Failed ", "error_type": "MemoryError"}', name="progress.JSON")

    assert metrics.value("training_failures_total", reason="oom") == 1


def test_utf_16_with_no_mark_is_refused_by_name(dump, warnings):
    assert not dump(("step=1 loss=0.5\n" * 9).encode("utf-16-le")).all_read
    assert "byte-order mark" in warnings()[0]


def test_explain_shows_each_kind_of_line_once(processes):
    output = processes.otel_train("dump", "--explain", str(SAMPLES / "reported/wenet-inf-cv.log")).finish()
    lines = [" ".join(line.split()) for line in output.splitlines()]

    assert [line[:7] for line in lines if line.startswith("Line")] == ["Line 1:", "Line 4:", "Line 5:"]
    assert {"train: epoch 7", "train: loss 21.408112", "eval: loss 12.90441", "rank 0"} <= set(lines)


def test_explain_shows_a_nan_and_nothing_of_what_the_launcher_printed(processes, tmp_path):
    script = (
        "from otel_train import Run\n"
        "with Run('a') as run:\n"
        "    for step, loss in enumerate((0.5, float('nan'), float('nan')), 1):\n"
        "        run.step(loss, tokens=9)\n"
        "        print('step', step, 'loss', loss, flush=True)\n"
        "    run.stage('evaluating')\n"
    )
    launcher = processes.otel_train("run", "--", sys.executable, "-c", script)
    log = launcher.finish() + launcher.log
    (tmp_path / "a.log").write_text(log)
    output = processes.otel_train("dump", "--explain", str(tmp_path / "a.log")).finish()

    assert "  training: 1 rank, step 3" in log
    assert re.findall(r"(?m)^Line \d+: (.*)", output) == ["step 1 loss 0.5", "step 2 loss nan"]


def test_explain_fails_on_a_file_that_gives_nothing(processes, tmp_path):
    (tmp_path / "job.log").write_text("waiting at step 3\n")
    command = processes.otel_train("dump", "--explain", "job.log")

    assert "Nothing is reported for this line" in command.finish(1)
    assert "--formats" in command.log

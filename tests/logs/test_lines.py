"""Lines in the style of many trainers and scripts, with invented numbers."""

import pytest

GIB = 2**30
LOSS, EVAL, LR = "loss phase=train", "loss phase=eval", "learning_rate"

CASES = {
    "key=value": ("step=7 loss=2.5 lr=1e-4 acc=0.5", {LOSS: 2.5, "step": 7, LR: 1e-4, "value name=acc": 0.5}),
    "our own line": (
        "rank=1 epoch=1 step=200 loss=2.3 lr=0.0003 step_time=50ms steps/s=19.5 tokens/s=20000 gpu_memory=1.50GiB "
        "gpu_peak=2.00GiB gpu_cache=3.00GiB gpu_cache_peak=4.00GiB host_memory=3.00GiB",
        {"loss rank=1": 2.3, "steps_per_second": 19.5, "tokens_per_second": 20000, "step_duration_seconds_sum": 0.05}
        | {"gpu_memory_allocated_bytes": 1.5 * GIB, "gpu_memory_reserved_peak_bytes": 4 * GIB},
    ),
    "brackets": ("Epoch [2/10], Step [100/600], Loss: 0.25", {LOSS: 0.25, "epoch": 2, "step": 100}),
    "running means": (
        "Epoch: [3][ 10/5005]\tTime  0.5 ( 0.6)\tLoss 6.5e+00 (6.9e+00)\tAcc@1   1.5 (  0.4)",
        {LOSS: 6.5, "epoch": 3, "step": 10, "value name=Acc@1": 1.5},
    ),
    "samples for steps": (
        "Train Epoch: 1 [640/60000 (1%)]\tLoss: 1.75\nTest set: Average loss: 0.5, Accuracy: 9000/10000 (90%)",
        {LOSS: 1.75, "epoch": 1, "loss phase=test": 0.5},
    ),
    "no signs": (
        "step 250: train loss 1.9, val loss 2.1\niter 260: loss 1.8, time 45.2ms, mfu 12.50%",
        {LOSS: 1.8, EVAL: 2.1, "step": 260, "mfu_ratio": 0.125},
    ),
    "bars between": (
        "| epoch   3 |   200/ 2983 batches | lr 5.00 | ms/batch 31.2 | loss  5.5 | ppl   244.7",
        {LOSS: 5.5, "epoch": 3, LR: 5, "value name=ppl": 244.7},
    ),
    "fairseq": (
        "2026-01-02 03:04:05 | INFO | train_inner | epoch 002:    100 / 1101 loss=7.5, nll_loss=6.9, wps=25000.5, "
        "ups=7, num_updates=1200, lr=0.00015, gnorm=1.25\n"
        "2026-01-02 03:05:05 | INFO | valid | epoch 002 | valid on 'valid' subset | loss 6.5 | ppl 60 | num_updates 2202",
        {LOSS: 7.5, EVAL: 6.5, "step": 1200, "gradient_norm": 1.25, "tokens_per_second phase=train": 25000.5},
    ),
    "mmengine": (
        "01/02 03:04:05 - mmengine - INFO - Epoch(train)  [2][ 50/463]  lr: 1.0000e-02  eta: 0:12:33  time: 0.25  "
        "data_time: 0.01  memory: 3000  loss: 1.5  loss_cls: 0.5",
        {LOSS: 1.5, LR: 0.01, "epoch": 2, "step": 50, "value name=loss_cls": 0.5},
    ),
    "detectron2": (
        "[01/02 03:04:05 d2.utils.events]:  eta: 1:02:03  iter: 19  total_loss: 2.5  loss_cls: 1.5  lr: 0.0004  "
        "max_mem: 2048M",
        {LOSS: 2.5, "step": 19, LR: 0.0004, "gpu_memory_allocated_peak_bytes": 2 * GIB},
    ),
    "one line for each epoch": (
        "Epoch 3 | Train Loss: 0.5 | Train Acc: 81.5% | Val Loss: 0.75 | Val Acc: 79.5% | LR: 0.01",
        {LOSS: 0.5, EVAL: 0.75, LR: 0.01, "value phase=train name=Acc": 81.5, "value phase=eval name=Acc": 79.5},
    ),
    "phase after the key": ("epoch: 1 loss/train: 0.5 loss_val: 0.75", {LOSS: 0.5, EVAL: 0.75}),
    "a heading": (
        "Epoch 4/25\n----------\ntrain Loss: 0.5 Acc: 0.7\nval Loss: 0.25 Acc: 0.9",
        {"epoch": 4, EVAL: 0.25},
    ),
    "a step for a prefix": ("100: loss 0.5\n200: loss 0.25", {"loss rank=0": 0.25, "step": 200}),
    "JSON Lines": (
        '{"step": 5, "loss": 1.5, "lr": 0.1, "note": "a: 1"}\n{"step":5,"loss":NaN,"mode":"val"}\n'
        '{"step": 6, "train": {"loss": 1.25}, "val": {"loss": null, "f1": 0.5}}',
        {LOSS: 1.25, EVAL: "nan", "step": 6, "value phase=eval name=f1": 0.5},
    ),
    "wrapped numbers": (
        "step: 1,200 loss: tensor(-0.5, device='cuda:1', grad_fn=<AddBackward0>) lr: np.float32(0.125) a: '3' "
        "b: array([4.], dtype=float32) c: tf.Tensor(5.0, shape=(), dtype=float32) d: Array(6., dtype=float32) "
        "e: Tensor(shape=[1], dtype=float32, place=Place(cpu), stop_gradient=True, [7.5]) "
        "f: <tf.Tensor: shape=(), dtype=float32, numpy=8.0>",
        {"step": 1200, LOSS: -0.5, LR: 0.125}
        | {f"value name={name}": value for name, value in zip("abcdef", (3, 4, 5, 6, 7.5, 8), strict=True)},
    ),
    "spellings of NaN": (
        "step 1 loss: NaN\nstep 2 loss=-inf\nstep 3 loss: tensor(nan)\nstep 4 | loss Infinity\nstep 5 loss: 1 info: 2",
        {"nonfinite_losses_total": 4, "first_nonfinite_step": 1},
    ),
    "parts and means of the loss": (
        "step=1 loss=1.0 ctc_loss=nan avg_loss=nan\nepoch 1 mean loss: nan\nBest loss: 0.25 at step 3",
        {LOSS: 1, "nonfinite_losses_total": 0, "step": 1},
    ),
    "the only loss": ("step=1 mse_loss=0.5 loss_scale=1024", {LOSS: 0.5}),
    "two losses and no sum": ("step=1 g_loss=0.5 d_loss=0.25", {LOSS: None, "value name=d_loss": 0.25}),
    "units": (
        "step 5 | loss 1 | 12.5k tok/s | 250 ms/step | peak_mem: 512MiB | load: 20ms",
        {"tokens_per_second": 12500, "steps_per_second": 4, "gpu_memory_allocated_peak_bytes": GIB / 2}
        | {"value name=load": 0.02},
    ),
    "a decimal comma": ("step: 3 lr: 0.1 loss: 0,532", {LOSS: None}),
    "Chinese": ("第1轮 step：30，loss：0.5，准确率：0.75", {LOSS: 0.5, "step": 30, "value name=准确率": 0.75}),  # noqa: RUF001
    "a printed configuration": (
        "Namespace(epoch=10, lr=0.1, step=5, loss=1)\nlr: 0.5\nepochs: 3\n  loss: 0.3\nwarmup step: 7, lr: 3\n"
        "step=1 loss=2",
        {LOSS: 2, "steps_total": 1, LR: None, "epoch": None},
    ),
    "a bar with a loss": (
        "\rEpoch 1:  45%|███   | 9/20 [00:01<00:01, 8.00it/s, v_num=0, train_loss=nan]" * 3
        + "\rValidation DataLoader 0:  50%|█ | 1/2 [00:00<00:00, 9it/s]",
        {"nonfinite_losses_total": 1, "step": 9, "epoch": 1, "steps_per_second": 8, "stage stage=evaluating": 1},
    ),
    "bars that are not training": (
        "Map: 100%|██| 500/500 [00:01<00:00, 400 examples/s]\n100%|██| 9/9 [00:01<00:00, 9it/s]\nstep=1 loss=2",
        {"step": 1, "rank_state state=running": 1},
    ),
    "Keras 2": (
        "Epoch 2/5\n 30/100 [=====>.....] - ETA: 3s - loss: 0.5 - acc: 0.8\x08\x08\r"
        "100/100 [===========] - 4s 40ms/step - loss: 0.25 - acc: 0.9 - val_loss: 0.75 - lr: 0.0010",
        {LOSS: 0.25, EVAL: 0.75, "epoch": 2, LR: 0.001, "steps_per_second phase=train": 25},
    ),
    "DeepSpeed": (
        "[2026-01-02 03:04:05,678] [INFO] [timer.py:260:stop] epoch=1/micro_step=80/global_step=20, "
        "RunningAvgSamplesPerSec=30.5, CurrSamplesPerSec=31.5, MemAllocated=1.5GB, MaxMemAllocated=3.0GB",
        {"epoch": 1, "step": 20, "samples_per_second": 31.5, "gpu_memory_allocated_peak_bytes": 3 * GIB},
    ),
    "Megatron": (
        " [2026-01-02 03:04:05] iteration       20/     100 | elapsed time per iteration (ms): 500.0 | lm loss: 5.0E+00 |\n"
        "[Rank 0] (after 20 iterations) memory (MB) | allocated: 1024.0 | max allocated: 2048.0 | reserved: 3072.0\n"
        "[Rank 1] (after 20 iterations) memory (MB) | allocated: 9.0 | max allocated: 9.0 | reserved: 9.0",
        {"rank_info": 1, "progress_ratio": 0.2, "eta_seconds": 40, "gpu_memory_reserved_bytes": 3 * GIB},
    ),
    "early FunASR": (
        "[2024-01-02 03:04:05,678][root][INFO] - train, rank: 0, epoch: 2/50, step: 30/900, total step: 1830, "
        "(loss_avg_rank: 0.5), (loss_avg_epoch: 0.75), (lr: 1.000e-04), [('acc', 0.9)], {'total_time': '0.250'}",
        {LOSS: 0.5, "step": 1830, "epoch": 2, "value name=loss_avg_epoch": 0.75, "progress_ratio": 0.04},
    ),
    "PaddleSpeech's classifier": (
        "[2026-01-02 03:04:05,678] [   TRAIN] - Epoch=3/50, Step=10/25 loss=1.5 acc=0.5 lr=0.000050 step/sec=2.00 | ETA 00:10:00\n"
        "[2026-01-02 03:04:06,678] [    EVAL] - [Evaluation result] dev_acc=0.75",
        {LOSS: 1.5, "epoch": 3, "steps_per_second": 2, "value phase=eval name=acc": 0.75},
    ),
    "PaddleSpeech's synthesis": (
        " iter: 9/100, Rank: 0, l1_loss: 0.5, duration_loss: 0.25, loss: 0.75, avg_reader_cost: 0.001 sec, "
        "avg_batch_cost: 0.25 sec, avg_samples: 64, avg_ips: 256.0 sequences/sec, max_mem_reserved: 2048 MB",
        {LOSS: 0.75, "samples_per_second": 256, "value name=avg_batch_cost": 0.25, "progress_ratio": 0.09}
        | {"value name=avg_reader_cost": 0.001, "gpu_memory_reserved_peak_bytes": 2 * GIB},
    ),
    "MindSpore's zoo": (
        "epoch: [ 2/ 90], step:[ 10/ 500], loss:[1.5/1.75], time:[120.5], lr:[0.01]",
        {LOSS: 1.5, "epoch": 2, LR: 0.01},
    ),
    "MindSpore's YOLO and BERT": (
        "epoch[2], iter[1], loss:723.5, 0.5 imgs/sec\n"
        "epoch: 2.0, current epoch percent: 0.5, step: 200, outputs are (Tensor(shape=[1], dtype=Float32, [ 1.05e+01]), 1)\n"
        "epoch: [2/20], loss: 30.5, epoch time: 138331.25, per step time: 250.0\n"
        "Result metrics for epoch 2: {'mAP': 0.35, 'loss': 0.5}",
        {LOSS: 10.5, EVAL: 0.5, "step": 200, "steps_per_second phase=train": 4, "steps_total phase=train": 2},
    ),
    "OpenNMT-tf 1": (
        "INFO:tensorflow:loss = 5.5, step = 100 (12.5 sec)\nINFO:tensorflow:source_words/sec: 12000\n"
        "INFO:tensorflow:Saving dict for global step 100: global_step = 100, loss = 4.5",
        {LOSS: 5.5, EVAL: 4.5, "tokens_per_second stream=source": 12000},
    ),
    "a vocoder": (
        " iter: 1/9, stft_loss: nan, generator_loss: nan, avg_batch_cost: 0.5 sec",
        {"nonfinite_losses_total": 1},
    ),
    "a validation line with no rank": (
        "Train: Rank: 1, loss: 1\nEpoch 3 Val info val_loss 2",
        {"rank_info": 1, EVAL: 2},
    ),
    "Megatron without its loss": (
        " iteration 5/ 90 | learning rate: 1E-4 | load_balancing_loss: 1.0E+00 |",
        {LOSS: None},
    ),
    "Keras after fit": (
        "Epoch 1/1\n9/9 - 1s - 2ms/step - loss: 0.5\n3/3 - 0s - 1ms/step - loss: 0.75\n1/1 ━━━ 0s 80ms/step",
        {LOSS: 0.5, EVAL: 0.75, "restarts_total": 0, "rank_state state=complete": 1},
    ),
    "OpenNMT-py": (
        "[2026-01-02 03:04:05,678 INFO] Step 50/ 1000; acc: 10.5; ppl: 900.0; xent: 6.75; lr: 0.00010; 12 sec;",
        {"step": 50, LR: 0.0001, LOSS: 6.75},
    ),
    "SentencePiece's BPE": (
        "  vocab_size: 400\nbpe_model_trainer.cc(268) LOG(INFO) Added: freq=66 size=100 all=5 active=1 piece=loss=nan",
        {"stage_progress_ratio": 0.25, LOSS: None, "value name=merges": 100},
    ),
}


@pytest.mark.parametrize(("text", "expected"), CASES.values(), ids=CASES)
def test_a_line_gives_its_numbers(dump, text, expected):
    assert dump(text + "\n").summary(*expected) == pytest.approx(expected)


PREFIXES = {
    "torchrun": ("[rank3]: ", 3),
    "torchrun's tee": ("[default3]:", 3),
    "srun": (" 3: ", 3),
    "srun and torchrun": ("0: [default1]:[rank3]:", 3),
    "mpirun": ("[1,3]<stdout>:", 3),
    "Ray": ("\x1b[36m(RayTrainWorker pid=77, ip=10.0.0.2)\x1b[0m ", 3),
    "kubectl": ("[pod/job-worker-1/main] 2026-01-02T03:04:05.123456789Z [rank3]:", 3),
    "the CRI": ("2026-01-02T03:04:05.123456789+01:00 stderr F [rank3]: ", 3),
    "compose": ("trainer-1  | ", 0),
    "logging": ("2026-01-02 03:04:05,678 - eval.py:12 - INFO - ", 0),
}


@pytest.mark.parametrize(("prefix", "rank"), PREFIXES.values(), ids=PREFIXES)
def test_a_prefix_gives_the_rank_and_hides_nothing(dump, prefix, rank):
    lines = ["step: 4, loss: 0.5", "Traceback (most recent call last):", '  File "a.py", line 1', "KeyError: 'x'"]
    metrics = dump("- (node_id=a, ip=10.0.0.2, pid=77) world_rank=3\n" + "".join(f"{prefix}{line}\n" for line in lines))

    assert (metrics.by("rank", "training_loss", phase="train"), metrics.select("training_value")) == (
        {str(rank): 0.5},
        [],
    )
    assert metrics.value("training_last_failure_info", rank=rank, type="KeyError", message="'x'") == 1


@pytest.mark.parametrize(
    "text",
    [
        "2026-01-02T03:04:05Z stdout P step: 4, loss: 0.\n2026-01-02T03:04:05Z stderr F noise\n2026-01-02T03:04:05Z stdout F 25\n",
        '{"log":"\\u001b[1mstep: 4, loss: 0.","stream":"stdout"}\n{"log":"25\\r\\n","stream":"stdout"}\n',
    ],
    ids=["CRI", "Docker"],
)
def test_a_line_that_a_container_runtime_split_is_read_whole(dump, text):
    assert dump(text).summary(LOSS, "steps_total") == {LOSS: 0.25, "steps_total": 1}


@pytest.mark.parametrize(
    ("name", "line", "rank"),
    [
        ("worker_2.log", "loss: 1", 2),
        ("workerlog.2", "loss: 1", 2),
        ("train-rank2.log", "loss: 1", 2),
        ("worker_2.log", "[rank3]: loss: 1", 3),
        ("worker_2.log", "[rank3]: rank: 4, loss: 1", 4),
        ("resnet50.log", "local_rank: 1, loss: 1", 0),
    ],
)
def test_the_rank_is_the_lines_then_the_prefixs_then_the_files(dump, name, line, rank):
    assert dump(line, name=name).by("rank", "training_loss") == {str(rank): 1}

"""A tiny MindSpore classifier and its data, for the tests' scripts."""

import json

import mindspore
import numpy as np
from mindspore import nn
from mindspore.train import Callback, Model

STEPS_PER_EPOCH = 5

mindspore.set_seed(1)


def data(batches=STEPS_PER_EPOCH, nan_at_step=None):
    features = np.random.default_rng(batches).normal(size=(batches * 8, 6)).astype(np.float32)
    labels = features[:, :3].argmax(1).astype(np.int32)
    if nan_at_step:
        features[(nan_at_step - 1) * 8] = np.nan
    rows = list(zip(features.reshape(-1, 8, 6), labels.reshape(-1, 8), strict=True))
    return mindspore.dataset.GeneratorDataset(rows, ["x", "y"], shuffle=False)


class StepWithLossScale(nn.TrainOneStepCell):
    """Has the outputs of TrainOneStepWithLossScaleCell, which does not run on a CPU."""

    def construct(self, *inputs):
        return super().construct(*inputs), mindspore.Tensor(False), mindspore.Tensor(1024.0)


def model(learning_rate=0.125, reduction="mean", tuple_outputs=False):
    network = nn.Dense(6, 3)
    loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction=reduction)
    optimizer = nn.SGD(network.trainable_params(), learning_rate)
    if tuple_outputs:
        return Model(StepWithLossScale(nn.WithLossCell(network, loss), optimizer))
    return Model(network, loss, optimizer, {"loss", "accuracy"})


class Truth(Callback):
    """Appends MindSpore's own numbers to `truth-0.jsonl`."""

    def on_train_step_end(self, run_context):
        outputs = run_context.original_args().net_outputs
        self._write(phase="train", loss=(outputs[0] if isinstance(outputs, tuple) else outputs).asnumpy().mean().item())

    def on_eval_end(self, run_context):
        self._write(phase="eval", **{name: float(value) for name, value in run_context.original_args().metrics.items()})

    def _write(self, **truth):
        with open("truth-0.jsonl", "a") as file:
            print(json.dumps(truth), file=file)

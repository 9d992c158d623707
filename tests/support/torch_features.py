"""What the installed torch can do, for the tests that also run on its oldest supported version."""

import torch.distributed

from otel_train.probes.collective_recorder import GLOO

GLOO_HAS_A_RECORDER = hasattr(torch._C._distributed_c10d, GLOO)

"""Makes Lightning Fabric's `save` a checkpoint. It has `torch.save` write into memory, which the hooks pass over."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager
from typing import Any

from otel_train.integrations.ambient import ambient
from otel_train.integrations.pytorch.stages import leave_stage
from otel_train.recording.process import registry
from otel_train.recording.process.wrapping import Arguments, Keywords, argument, wrap
from otel_train.recording.run import session_of


def switch_on(module: Any) -> None:
    wrap(registry.FABRIC, module, "Fabric.save", _before_saving, leave_stage)


def _before_saving(arguments: Arguments, keywords: Keywords) -> AbstractContextManager[None] | None:
    if not (run := ambient.of_this_thread()):
        return None
    session = session_of(run)
    path, state = argument(arguments, keywords, 1, "path"), argument(arguments, keywords, 2, "state")
    return session.begin_save(state, path, is_stage=threading.get_ident() == session.life.training_thread)

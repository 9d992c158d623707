"""Values on their way from a device to the host. Starting a transfer and asking after it never wait."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

_BUFFERS_PER_BLOCK = 256
_PLACEHOLDER = 113  # any number that every dtype can hold


class Transfer:
    def ready(self) -> bool:
        raise NotImplementedError

    def has_landed(self) -> bool:
        """Like `ready`, but safe on any thread. It may be false for a transfer that is ready."""
        return self.ready()

    def result(self) -> float:
        """Call this once, and only when ready."""
        raise NotImplementedError


class _Cell(NamedTuple):
    buffer: Any
    event: Any


class PinnedBuffers:
    """Page-locked scalars, reused. There are as many as the host ever ran ahead, so none is overwritten."""

    def __init__(self) -> None:
        self._free: dict[object, list[_Cell]] = {}

    def copy(self, torch: Any, backend: Any, tensor: Any) -> Transfer:
        # The tensor's own dtype, or torch would allocate on the device to convert it.
        free = self._free.setdefault((tensor.dtype, tensor.device.index), [])
        if not free:
            # A tensor made in inference mode could not be written outside it.
            with torch.inference_mode(False):
                block = torch.empty(_BUFFERS_PER_BLOCK, dtype=tensor.dtype, device="cpu", pin_memory=True)
                free.extend(_Cell(buffer, backend.Event()) for buffer in block.unbind())
        cell = free.pop()
        placeholder = cell.buffer.fill_(_PLACEHOLDER).item()
        cell.buffer.copy_(tensor.reshape(()), non_blocking=True)
        cell.event.record(backend.current_stream(tensor.device))
        return _PinnedTransfer(cell, placeholder, free)


class _PinnedTransfer(Transfer):
    def __init__(self, cell: _Cell, placeholder: object, free: list[_Cell]) -> None:
        self._cell = cell
        self._placeholder = placeholder
        self._free = free

    def ready(self) -> bool:
        return bool(self._cell.event.query())

    def has_landed(self) -> bool:
        # Querying the event from another thread could abort a CUDA graph capture. Reading host memory cannot.
        return bool(self._cell.buffer.item() != self._placeholder)

    def result(self) -> float:
        number = self._cell.buffer.item()
        self._free.append(self._cell)
        return float(number)


class JaxTransfer(Transfer):
    def __init__(self, array: Any) -> None:
        self._array = array
        array.copy_to_host_async()

    def ready(self) -> bool:
        # A donated array never becomes ready, and result() reports that.
        return bool(self._array.is_deleted() or self._array.is_ready())

    def result(self) -> float:
        return float(self._array.item())


class BackgroundRead(Transfer):
    """For frameworks whose only way to the host waits: a thread waits instead of the training loop."""

    def __init__(self, read: Callable[[], float]) -> None:
        self._outcome: float | Exception | None = None
        threading.Thread(target=self._wait, args=(read,), name="otel-train-read", daemon=True).start()

    def _wait(self, read: Callable[[], float]) -> None:
        try:
            self._outcome = read()
        except Exception as error:
            self._outcome = error

    def ready(self) -> bool:
        return self._outcome is not None

    def result(self) -> float:
        if isinstance(self._outcome, float):
            return self._outcome
        raise RuntimeError(self._outcome)

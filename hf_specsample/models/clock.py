"""Timing that does not make the host wait for the device."""

import time
from typing import Any

import torch


class Clock:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events = torch.get_device_module(device) if device.type in ("cuda", "xpu") else None

    def mark(self) -> Any:
        if self._events is None:
            return time.perf_counter()
        event = self._events.Event(enable_timing=True)
        event.record(self._events.current_stream(self._device))
        return event

    def seconds(self, start: Any, end: Any) -> float:
        """Between two marks. Ask after the round's transfer, when both have passed."""
        if self._events is None:
            return end - start
        if not end.query():
            end.synchronize()
        return start.elapsed_time(end) / 1000

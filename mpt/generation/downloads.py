"""Copies to the host that do not wait for the steps that run ahead."""

from collections.abc import Callable

import torch


def start_download(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Returns a function that waits for the copy on the host, and not for work that is queued after this call."""
    if not tensor.is_cuda:
        return tensor.cpu
    on_host = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> torch.Tensor:
        copied.synchronize()
        return on_host

    return wait

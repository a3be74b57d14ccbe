"""Captures CUDA graphs that share a memory pool and a stream, and that are destroyed together.

A graph keeps the address of its stream's cuBLAS workspace. Newer versions of torch free that workspace when any graph
of the stream is destroyed (pytorch issue 193402), so graphs with different lifetimes must not share a stream.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable

import torch

# Streams are used again, by device, because older versions of torch keep each one's workspace for good.
_idle_streams: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)


class CudaGraphs:
    """A decoder's `Capture`. Graphs never overlap and keep no result in their own memory, so they share one pool."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.pool = device, torch.cuda.graph_pool_handle()
        self.pool_bytes = 0
        """Nothing else can use this memory while a graph lives."""
        # A graph whose capture failed must not be destroyed before the others either.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        with torch.cuda.device(device):
            idle = _idle_streams[torch.cuda.current_device()]
            self.stream = idle.pop() if idle else torch.cuda.Stream()
            weakref.finalize(self, idle.append, self.stream)
            self._make_workspace()

    def __call__(self, function: Callable[[], None]) -> Callable[[], None]:
        # On another current device the work would run for real, and leave the graph empty.
        with torch.cuda.device(self.device):
            return self._record(function)

    def guard_pool(self) -> None:
        """Call this after replays that the host will not wait for, since their graphs may be dropped before they end.

        With expandable segments, torch unmaps the pool after waiting only for the stream on which it was allocated.
        """
        self.stream.wait_stream(torch.cuda.current_stream(self.device))

    def _record(self, function: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        # A capture can neither use the allocator's idle memory nor release it. `torch.cuda.graph` always empties it.
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > torch.cuda.mem_get_info()[0]:
            torch.cuda.empty_cache()
        reserved_before = torch.cuda.memory_reserved()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            # NCCL's watchdog thread makes CUDA calls, which the default mode would count as errors.
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                function()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self.stream)
        self.pool_bytes += torch.cuda.memory_reserved() - reserved_before
        return graph.replay

    def _make_workspace(self) -> None:
        """If cuBLAS first ran on this stream in a capture, its workspace could keep that graph's pool alive."""
        # Replays of the stream's last graphs may still be using the workspace.
        self.guard_pool()
        with torch.cuda.stream(self.stream):
            ones = torch.ones(16, 16, dtype=torch.float16, device=self.device)
            torch.addmm(ones[0], ones @ ones, ones)

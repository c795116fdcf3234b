"""Parallelism within one image: thread pools, SIMD build selection and progress callbacks."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

import numpy as np

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

STRIP_PIXELS = 1 << 18
_READ_AHEAD_COUNT = 3
_SIMD = np.show_config(mode="dicts").get("SIMD Extensions", {})
# numpy has already queried the CPU and the OS. Since 2.4, it reports AVX2 as X86_V3.
HAS_AVX2 = not {"AVX2", "X86_V3"}.isdisjoint([*_SIMD.get("baseline", ()), *_SIMD.get("found", ())])

ProgressCallback = Callable[[int, int], None]  # receives the frame number and the frame count
progress_callback: ContextVar[ProgressCallback | None] = ContextVar("progress", default=None)
current_input: ContextVar[str] = ContextVar("current_input", default="")  # names a log line
thread_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)
_pools: ContextVar[dict[int, Executor] | None] = ContextVar("pools", default=None)


def count_available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def count_usable_threads() -> int:
    return thread_limit.get() or count_available_cores()


def split_into_strips(shape: tuple[int, ...], max_pixels: int = STRIP_PIXELS) -> list[slice]:
    """Return row slices that depend only on `shape`, so the thread count affects no result."""
    height, width = shape[:2]
    strip_count = -(-height * width // max_pixels)
    if strip_count > 1:
        strip_count += strip_count % 2
    row_count = -(-height // (4 * strip_count)) * 4  # whole 4×4 blocks, for the quality metric
    return [slice(top, min(top + row_count, height)) for top in range(0, height, row_count)]


@contextmanager
def reuse_thread_pools() -> Iterator[None]:
    """Share thread pools among `map_threads` calls, since a start-up costs as much as a call."""
    pools: dict[int, Executor] = {}
    token = _pools.set(pools)
    try:
        yield
    finally:
        _pools.reset(token)
        for pool in pools.values():
            pool.shutdown(cancel_futures=True)


def map_threads(function: Callable[[ItemT], ResultT], items: Sequence[ItemT]) -> list[ResultT]:
    """Apply `function`, which must release the GIL, to `items` on threads, preserving order."""
    if len(items) <= 1 or (worker_count := count_usable_threads()) == 1:
        return [function(item) for item in items]
    if (pools := _pools.get()) is None:
        with reuse_thread_pools():
            return map_threads(function, items)
    if worker_count not in pools:
        from concurrent.futures import ThreadPoolExecutor

        pools[worker_count] = ThreadPoolExecutor(worker_count)
    return list(pools[worker_count].map(function, items))


def read_ahead(items: Iterator[ItemT]) -> Iterator[ItemT]:
    """Yield `items`, while a background thread produces the next ones."""
    if count_usable_threads() == 1:
        yield from items
        return
    from concurrent.futures import ThreadPoolExecutor

    pool, context = ThreadPoolExecutor(1), copy_context()
    context.run(thread_limit.set, count_usable_threads() - 1)
    pending: deque[Future[list[ItemT]]] = deque()
    try:
        while True:
            while len(pending) < _READ_AHEAD_COUNT:
                pending.append(pool.submit(context.run, lambda: [*islice(items, 1)]))
            if not (batch := pending.popleft().result()):
                return
            yield batch.pop()
    finally:
        pool.shutdown(cancel_futures=True)


def get_kernel_path(path: list[str]) -> list[str]:
    """Return the package `__path__`, preceded by its `avx2` directory if the CPU supports AVX2.

    setup.py builds both variants from one source, and they round alike, so the output is identical.
    """
    return [os.path.join(path[0], "avx2"), *path] if HAS_AVX2 else path


def report_progress(frame_number: int, frame_count: int) -> None:
    if callback := progress_callback.get():
        callback(frame_number, frame_count)

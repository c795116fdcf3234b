"""Runs jobs in parallel within the CPU and memory limits, and yields their reports in order."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, NamedTuple

from kmq.batch.job import Job
from kmq.batch.report import Report
from kmq.errors import describe_error
from kmq.formats.reader import probe_size
from kmq.parallel import count_available_cores

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

OWN_CGROUPS, CGROUP_ROOT = "/proc/self/cgroup", "/sys/fs/cgroup"
_ASSUMED_MEMORY = 8 << 30  # on Windows, which has no sysconf


def count_usable_cores() -> int:
    """Return the number of cores, limited by the CPU quotas of the process's cgroups."""
    core_count = count_available_cores()
    for directory in _iter_cgroup_directories("cpu"):
        quota = _read_integers(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2 and min(quota) > 0:  # CPU time and period
            core_count = min(core_count, -(-quota[0] // quota[1]))
    return core_count


def get_usable_memory() -> int:
    """Return the limit in bytes: the cgroups' limits, and at most half of physical memory."""
    memory = _ASSUMED_MEMORY
    with suppress(AttributeError, ValueError, OSError):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [memory // 2]
    for directory in _iter_cgroup_directories("memory"):
        limits += _read_integers(directory, "memory.max", "memory.high", "memory.limit_in_bytes")
    return min(limits)


def _iter_cgroup_directories(controller: str) -> Iterator[str]:
    """Yield the directories of this process's cgroup and its ancestors, whose limits all apply."""
    for line in _read_text(OWN_CGROUPS).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            # Version 2 has one tree, and version 1 has one for each controller.
            root = f"{CGROUP_ROOT}/{controller}" if controllers else CGROUP_ROOT
            parts = path.rstrip("/").split("/")
            yield from (root + "/".join(parts[: end + 1]) for end in range(len(parts)))


def _read_integers(directory: str, *names: str) -> list[int]:
    """Return the integers in the existing files `names`, omitting "max" and -1 (no limit)."""
    fields = [field for name in names for field in _read_text(f"{directory}/{name}").split()]
    return [int(field) for field in fields if field.isdigit()]


def _read_text(path: str) -> str:
    with suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read())
    return ""


_MAX_QUEUED_TASKS = 256  # enough for a cluster, and independent of the batch size
_SMALL_FILE_BYTES = 1 << 15
_LARGE_FILE_BYTES = 1 << 20
_TAIL_JOBS_PER_CORE = 16
_MAX_JOBS_PER_TASK = 16  # submitting a task costs half of an icon's processing time
_PROCESS_BYTES = 48 << 20  # Python, numpy and Pillow, before any image
_BYTES_PER_PIXEL = 24  # the peak of a search for a quality, with a safety margin
_BYTES_PER_FRAME_PIXEL = 120  # an animation holds the frames that it reads ahead
_ANIMATION_SUFFIXES = ".gif", ".apng", ".webp", ".mp4", ".m4v", ".mov", ".webm", ".mkv"


class _ResourceBudget(NamedTuple):
    """The cores and the bytes of memory that the workers of a pool may use together."""

    core_count: int
    worker_count: int
    memory: int

    def can_admit(self, memory_needs: Sequence[int]) -> bool:
        """Return True if the largest `memory_needs` fit at once, as any tasks may overlap."""
        return (
            sum(memory_needs) <= self.memory
            or sum(sorted(memory_needs)[-self.worker_count :]) <= self.memory
        )

    def get_thread_count(self, memory_bytes: int) -> int:
        """Return a job's thread count. One that blocks others for memory also gets their cores."""
        return max(
            self.core_count // self.worker_count,
            min(self.core_count, self.core_count * memory_bytes // self.memory),
        )


def run_jobs(
    jobs: Sequence[Job],
    cores: int | None = None,
    executor: Executor | None = None,
    create_pool: Callable[[int], Executor] | None = None,
) -> Iterator[Report]:
    """Yield a report per job, from `executor` or else from `create_pool(worker_count)`."""
    if executor:
        yield from _run_in_order([[job] for job in jobs], executor)
        return
    cores = cores or count_usable_cores()
    sizes = [_get_input_size(job) for job in jobs] if len(jobs) > 1 and cores > 1 else []
    # Small files spend most of their time in Python, where threads contend for the GIL.
    if not sizes or (not create_pool and sum(sizes) < _SMALL_FILE_BYTES * len(jobs)):
        yield from (job.run(cores) for job in jobs)
    else:
        yield from _run_in_parallel(jobs, sizes, cores, create_pool or _create_thread_pool)


def _run_in_parallel(
    jobs: Sequence[Job],
    sizes: Sequence[int],
    core_count: int,
    create_pool: Callable[[int], Executor],
) -> Iterator[Report]:
    """Run `jobs`, whose files have `sizes` bytes, and yield their reports in order."""
    # A file that is more than one core's share of the work gets all cores, ahead of the rest.
    large_size = max(_LARGE_FILE_BYTES, sum(sizes) // core_count)
    reports_by_index = {
        index: jobs[index].run(core_count) for index, size in enumerate(sizes) if size > large_size
    }
    remaining = [index for index in range(len(jobs)) if index not in reports_by_index]
    order = _order_large_first(remaining, sizes, core_count)
    pooled_jobs = [jobs[index] for index in order]
    with closing(_run_on_pool(pooled_jobs, core_count, create_pool)) as reports:
        indexed_reports = zip(order, reports, strict=True)
        for index in range(len(jobs)):
            while index not in reports_by_index:
                reports_by_index.update([next(indexed_reports)])
            yield reports_by_index.pop(index)


def _order_large_first(order: list[int], sizes: Sequence[int], core_count: int) -> list[int]:
    """Sort the last jobs by descending size, since a late large job leaves cores idle."""
    tail_start = max(0, len(order) - _TAIL_JOBS_PER_CORE * core_count)
    head, tail = order[:tail_start], order[tail_start:]
    mean = sum(sizes[index] for index in tail) / max(1, len(tail))
    return head + sorted(tail, key=lambda index: -max(sizes[index], 1.5 * mean))


def _get_input_size(job: Job) -> int:
    with suppress(OSError, ValueError):
        return 0 if job.source.early_report else os.path.getsize(job.path)
    return 0


def _estimate_memory(job: Job) -> int:
    """Return the peak bytes of `job`, estimated from its file's header."""
    width, height = (not job.source.early_report and probe_size(job.path)) or (0, 0)
    may_be_animated = job.path.suffix.lower() in _ANIMATION_SUFFIXES
    return width * height * (_BYTES_PER_FRAME_PIXEL if may_be_animated else _BYTES_PER_PIXEL)


def _create_thread_pool(worker_count: int) -> Executor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(worker_count)


def _run_on_pool(
    jobs: Sequence[Job], core_count: int, create_pool: Callable[[int], Executor]
) -> Generator[Report, None, None]:
    """Run `jobs` on a new pool. If a worker dies, retry the next job alone to find the cause."""
    from concurrent.futures import BrokenExecutor

    memory = get_usable_memory()
    done_count, is_isolated = 0, False
    while done_count < len(jobs):
        batch = jobs[done_count : done_count + 1] if is_isolated else jobs[done_count:]
        worker_count = max(1, min(core_count, len(batch), memory // (2 * _PROCESS_BYTES)))
        image_memory = max(1, memory - (worker_count + 1) * _PROCESS_BYTES)
        budget = _ResourceBudget(core_count, worker_count, image_memory)
        pool = create_pool(worker_count)
        try:
            tasks = _group_into_tasks(batch, worker_count)
            for report in _run_in_order(tasks, pool, budget, fatal_errors=(BrokenExecutor,)):
                done_count += 1
                yield report
            is_isolated = False
        except BrokenExecutor:
            if is_isolated:
                yield batch[0].make_report("error", "its worker was killed, perhaps for memory")
                done_count += 1
            is_isolated = not is_isolated
        finally:
            pool.shutdown(cancel_futures=True)


def _group_into_tasks(jobs: Sequence[Job], worker_count: int) -> list[list[Job]]:
    """Batch small files into tasks, as long as every worker still gets several tasks."""
    max_job_count = min(_MAX_JOBS_PER_TASK, len(jobs) // (4 * worker_count))
    tasks: list[list[Job]] = []
    capacity = 0
    for job in jobs:
        size = _get_input_size(job)
        if not tasks or size > capacity or len(tasks[-1]) >= max_job_count:
            tasks.append([])
            capacity = _SMALL_FILE_BYTES
        tasks[-1].append(job)
        capacity -= size
    return tasks


def _run_in_order(
    tasks: Sequence[Sequence[Job]],
    executor: Executor,
    budget: _ResourceBudget | None = None,
    fatal_errors: tuple[type[Exception], ...] = (),
) -> Iterator[Report]:
    """Yield the reports of `tasks`. Executor failures become reports, except `fatal_errors`."""
    queued: deque[Future[list[Report]]] = deque()
    memory_needs: deque[int] = deque()  # of the queued tasks, and of the next if it has to wait
    try:
        for index, task in enumerate(tasks):
            for pending_task in tasks[index + len(queued) : index + _MAX_QUEUED_TASKS]:
                if len(memory_needs) == len(queued):
                    memory_needs.append(max(map(_estimate_memory, pending_task)) if budget else 0)
                if budget and queued and not budget.can_admit(memory_needs):
                    break
                thread_count = budget.get_thread_count(memory_needs[-1]) if budget else 1
                queued.append(executor.submit(_run_task, pending_task, thread_count, os.urandom(8)))
            memory_needs.popleft()
            try:
                yield from queued.popleft().result()
            except fatal_errors:
                raise
            except Exception as error:
                failure = f"its worker failed: {describe_error(error)}"
                yield from (job.make_report("error", failure) for job in task)
    finally:
        for future in queued:
            future.cancel()


def _run_task(task: Sequence[Job], thread_count: int, _nonce: bytes) -> list[Report]:
    """Run one task. `_nonce` stops Dask, which caches by arguments, from skipping a rerun."""
    return [job.run(thread_count) for job in task]

"""Signal handling and worker processes. No worker or temporary file outlives the command."""

from __future__ import annotations

import os
import signal
import sys
import threading
import warnings
from typing import TYPE_CHECKING

from kmq.files import remove_temporary_files

if TYPE_CHECKING:
    from concurrent.futures import Executor

_MAX_WINDOWS_WORKERS = 61  # Windows waits on at most 63 handles, and the pool uses two


def initialize_process() -> None:
    """Set up the standard streams and signal handlers of the main process or a worker."""
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    _discard_native_stderr()
    warnings.simplefilter("ignore")  # Pillow's warnings would break the one-line reports
    for name in "SIGINT", "SIGTERM", "SIGHUP":
        signum = getattr(signal, name, None)
        if signum and signal.getsignal(signum) != signal.SIG_IGN:  # nohup ignores SIGHUP
            signal.signal(signum, _handle_signal)


def _handle_signal(signum: int, _frame: object) -> None:
    stop_workers()
    # Re-raising the signal, unlike exiting, also stops a shell loop that runs kmq.
    signal.signal(signum, signal.SIG_DFL)
    signal.raise_signal(signum)


def stop_workers() -> None:
    """Terminate all worker processes, and remove this process's temporary files."""
    if multiprocessing := sys.modules.get("multiprocessing"):
        for worker in (workers := multiprocessing.active_children()):
            worker.terminate()
        for worker in workers:
            worker.join(5)
    remove_temporary_files()


def create_worker_pool(worker_count: int) -> Executor:
    """Create a process pool, since k-means and small files hold the GIL much of the time."""
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

    from kmq.cli.log import is_logging

    if sys.platform == "win32":
        worker_count = min(worker_count, _MAX_WINDOWS_WORKERS)
    # Python 3.14's default, a fork server, starts slowly and needs a directory in /tmp.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    try:
        return ProcessPoolExecutor(worker_count, context, _initialize_worker, (is_logging(),))
    except (OSError, NotImplementedError):  # its locks need /dev/shm, which sandboxes may lack
        return ThreadPoolExecutor(worker_count)


def _initialize_worker(is_verbose: bool) -> None:
    import multiprocessing

    from kmq.cli.log import enable_logging

    def wait_for_parent_exit() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    initialize_process()
    if is_verbose:
        enable_logging()
    threading.Thread(target=wait_for_parent_exit, daemon=True).start()


def _discard_native_stderr() -> None:
    """Redirect descriptor 2, where libtiff logs, to the null device; keep `sys.stderr` working."""
    if sys.stderr.fileno() == 2:
        sys.stderr = open(os.dup(2), "w", 1, sys.stderr.encoding, "backslashreplace")  # noqa: SIM115
        with open(os.devnull, "wb") as null_device:
            os.dup2(null_device.fileno(), 2)

"""Entry point of the `kmq` command: configures the process before numpy loads, and exits fast."""

import gc
import os
import sys


def main() -> None:
    # kmq schedules its own threads, and idle BLAS threads would busy-wait on the cores.
    for name in "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS":
        os.environ[name] = "1"
    # A spawned worker would otherwise import modules from the working directory.
    os.environ["PYTHONSAFEPATH"] = "1"
    gc.set_threshold(50_000)  # imports create almost no cyclic garbage

    from kmq.cli.commands import run_cli

    os._exit(run_cli(sys.argv[1:]))  # output is flushed, and numpy teardown takes 10 ms


if __name__ == "__main__":
    main()

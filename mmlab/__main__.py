"""The command as a process of its own."""

import gc
import os
import sys


def run() -> int:
    """Run the command line with the interpreter set up for a short process."""
    # Imports make many lasting objects and no garbage. Searching them, at the default threshold
    # and again at the exit, is a sixth of a short command's time.
    gc.set_threshold(100_000)
    # NumPy would start a pool of threads for linear algebra, which no command does.
    if sys.argv[1:2] != ["lab"]:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    from mmlab.cli import main

    status = main()
    gc.freeze()
    return status


if __name__ == "__main__":
    sys.exit(run())

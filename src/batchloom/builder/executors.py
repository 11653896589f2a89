"""Where shard jobs run."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager

from batchloom.builder.jobs import Job, run_job
from batchloom.errors import BatchloomError

Submit = Callable[[Job], "Future[None]"]


def available_cores() -> int:
    from loky import cpu_count  # Unlike the standard library's, it knows a container's limits.

    return int(cpu_count())


def _run_here(job: Job) -> "Future[None]":
    run_job(job)
    done: Future[None] = Future()
    done.set_result(None)
    return done


@contextmanager
def local_executor(workers: int) -> Iterator[Submit]:
    """Yield a function that starts a job: in this process for one worker, else in a pool that ends with the block."""
    if workers == 1:
        yield _run_here
        return
    # loky starts fresh interpreters that do not import the user's script, which therefore needs no `__main__` guard.
    from loky import ProcessPoolExecutor

    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
    pool = ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(os.getpid(),), env=one_thread)
    try:
        yield lambda job: pool.submit(run_job, job)
    except BrokenExecutor as error:
        raise BatchloomError(
            "A build worker was killed, perhaps for lack of memory. Run the build again, with fewer workers if this "
            "recurs; it continues from its finished shards."
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def _start_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=end_with_parent, daemon=True).start()

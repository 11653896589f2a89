"""Making batches ahead of the caller, on threads: collation is compiled and releases the GIL."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from batchloom.retrying import give_up_when

Item = TypeVar("Item")
Result = TypeVar("Result")


def prefetched(
    function: Callable[[Item], Result], items: Iterator[Item], *, workers: int, depth: int
) -> Generator[Result, None, None]:
    """Yield `function(item)` in order, with up to `depth` results made ahead. An error comes in its turn."""
    if not workers:
        yield from map(function, items)
        return
    unwanted = threading.Event()
    pool = ThreadPoolExecutor(workers, "batchloom", give_up_when, (unwanted,))
    waiting: deque[Future[Result]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > depth:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        unwanted.set()
        pool.shutdown(wait=False, cancel_futures=True)

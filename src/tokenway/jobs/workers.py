"""Running one function over many items in worker processes, with the results in order."""

from __future__ import annotations

import collections
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Protocol, TypeVar, cast

from tokenway.core.errors import DataError

if TYPE_CHECKING:
    from concurrent.futures import Future
    from multiprocessing.connection import Connection

Item = TypeVar("Item")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., object])

_work: Callable[[object], object]  # Set in each worker process.


class Mapper(Protocol):
    """Gives the results in the items' order. Closing the generator stops the work."""

    def __call__(self, work: Callable[[Item], Result], items: Iterable[Item], /) -> Generator[Result]: ...


def with_stack_room(function: Function) -> Function:
    """Gives it so large a frame that all the calls under it fit in the same chunk of CPython's stack.

    The usual chunks have 16 KiB, and each call that crosses an end maps a new one. When a hot loop happens to lie on
    one, as in importing Numba, that costs a tenth of a second.
    """
    function.__code__ = function.__code__.replace(co_stacksize=1 << 15)
    return function


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_order(work: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Generator[Result]:
    """Takes only a few items ahead of the results. Closing the generator stops the workers at once."""
    items = iter(items)
    first = list(itertools.islice(items, workers))
    if len(first) < 2 or multiprocessing.current_process().daemon:
        yield from map(work, itertools.chain(first, items))
        return
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor  # One process need not load it.

    # Forked workers share the loaded tokenizer, and the caller's script needs no `__main__` guard.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    stop, request_stop = context.Pipe(duplex=False)
    temporary = tempfile.TemporaryDirectory(prefix="tokenway-", ignore_cleanup_errors=True)
    settings = cast(Callable[[object], object], work), stop, temporary.name
    pool = ProcessPoolExecutor(len(first), context, _start_worker, settings)
    pending: collections.deque[Future[object]] = collections.deque()
    try:
        for item in itertools.chain(first, items):
            pending.append(pool.submit(_run, item))
            if len(pending) > 3 * workers:
                yield cast(Result, pending.popleft().result())
        while pending:
            yield cast(Result, pending.popleft().result())
    except BrokenProcessPool:
        raise DataError(
            "a worker process died, perhaps for lack of memory",
            "Run the same command to carry on, with fewer workers if need be.",
        ) from None
    finally:
        if pending:
            request_stop.send(None)
        pool.shutdown()
        temporary.cleanup()


def _start_worker(work: Callable[[object], object], stop: Connection, temporary: str) -> None:
    global _work
    _work = work
    tempfile.tempdir = temporary  # A worker that is stopped can't delete its own temporary files.
    gc.freeze()  # Collecting would go through, and so copy, all that was inherited.
    gc.set_threshold(100_000)  # Records are many objects, with no cycles.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The workers fill the cores already.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=_exit_on_stop, args=(stop,), daemon=True).start()


def _exit_on_stop(stop: Connection) -> None:
    from multiprocessing.connection import wait

    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([stop, parent.sentinel])
    os._exit(1)


def _run(item: object) -> object:
    return _work(item)

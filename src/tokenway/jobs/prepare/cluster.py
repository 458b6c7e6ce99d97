"""Running the same work as Ray tasks. Ray schedules them, and runs one again if its worker or node dies."""

from __future__ import annotations

import collections
import contextlib
import functools
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator
from types import ModuleType

from tokenway.core.errors import DataError, import_extra
from tokenway.jobs.workers import Item, Mapper, Result

_RETRIES = 5
_TASKS_A_CORE = 3


@contextlib.contextmanager
def ray_workers(address: str, workers: int | None) -> Iterator[Mapper]:
    """`workers` limits the tasks in flight. A connection that the caller made is used, and left open."""
    ray = import_extra("ray", "ray", "Running on a Ray cluster")
    is_ours = not ray.is_initialized()
    try:
        if is_ours:
            ray.init(address=address, log_to_driver=False, logging_level="error")
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise DataError(f"no Ray cluster answers: {error}", "Start one with: ray start --head", address) from None
    try:
        yield functools.partial(_map_in_order, ray, workers)
    finally:
        if is_ours:
            ray.shutdown()


def _map_in_order(
    ray: ModuleType, limit: int | None, work: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[Result]:
    task = ray.remote(max_retries=_RETRIES, scheduling_strategy="SPREAD")(_run)
    shared = ray.put(pickle.dumps(work))
    pending: collections.deque[object] = collections.deque()

    def next_result() -> Result:
        try:
            result, error = ray.get(pending.popleft())
        except ray.exceptions.RayError as failure:
            remedy = "Check that every node has Tokenway and enough memory, and run the same command to carry on."
            raise DataError(f"a Ray task failed: {str(failure).strip().splitlines()[-1]}", remedy) from None
        if error is not None:
            raise error
        return result

    try:
        for item in items:
            pending.append(task.remote(shared, item))
            # Asked each time, since a cluster may grow.
            while len(pending) >= (limit or _TASKS_A_CORE * max(ray.cluster_resources().get("CPU", 1), 1)):
                yield next_result()
        while pending:
            yield next_result()
    finally:
        for reference in pending:
            ray.cancel(reference, force=True)


def _run(work: bytes, item: object) -> tuple[object, Exception | None]:
    """Errors come back as they are, and not wrapped in Ray's."""
    try:
        return _loaded(work)(item), None
    except FileNotFoundError as error:
        remedy = "Keep the inputs and out in a bucket, or on a file system that every node has at the same path."
        return None, DataError("a Ray node can't see this file", remedy, str(error.filename))
    except (DataError, OSError) as error:
        return None, error


@functools.lru_cache(maxsize=1)
def _loaded(work: bytes) -> Callable[[object], object]:
    """A worker keeps its tokenizer from task to task."""
    return pickle.loads(work)

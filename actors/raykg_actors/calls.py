"""Calls to an actor that never block on Ray, and the thread that copies far actors' replies into the ring.

Closing and garbage collection can happen anywhere: in a signal handler, inside one of Ray's own calls, or on the thread
that receives Ray's replies. A call that waited for Ray there would wait for ever.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import pickle
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, RayError, RayTaskError

from raykg_actors.forks import ray_was_inherited
from raykg_actors.hosts import ChannelLostError, Deadline

_PLACEMENT_OPTIONS = ("num_cpus", "num_gpus", "memory", "resources", "accelerator_type", "label_selector")


class PoolActor:
    """An actor of a pool. `options` are those that it was started with."""

    def __init__(self, number: int, handle: Any, options: Mapping[str, Any]) -> None:
        self.number, self.handle, self.options = number, handle, options
        self.is_stopped = False
        self._context = ray.get_runtime_context()
        self._process, self._made_in = os.getpid(), self._connection()

    def _connection(self) -> tuple[str, str]:
        """After `ray.shutdown()` and `ray.init()`, the node is new for a new cluster, and the job for the same one."""
        return self._context.get_node_id(), self._context.get_job_id()

    def is_callable(self) -> bool:
        """False in a forked child, and once Ray has been shut down here, since a new Ray would not know the actor."""
        return self._process == os.getpid() and ray.is_initialized() and self._connection() == self._made_in

    def check_callable(self) -> None:
        """Raises a ValueError if the pool is closed, or a RuntimeError if Ray has been shut down."""
        if self.is_stopped:
            raise ValueError("the pool is closed")
        if not self.is_callable():
            raise RuntimeError("Ray was shut down, and this loader's actors with it; make a new Loader")

    def stop(self) -> None:
        """Kills the actor for good, if this process can still reach it."""
        if self.is_callable():
            ray.kill(self.handle)

    def placement_report(self) -> str:
        """Why the actor may not have started, for an error."""
        asked = {name: self.options[name] for name in _PLACEMENT_OPTIONS if name in self.options}
        free = ray.available_resources()
        free = {name: amount for name, amount in sorted(free.items()) if not name.startswith("node:")}
        nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        labels = {f"{key}={node['Labels'].get(key)}" for key in asked.get("label_selector") or () for node in nodes}
        offered = f"{free} free" + (f", on nodes with {', '.join(sorted(labels))}" if labels else "")
        return (
            f"It asks for {asked}, and the cluster has {offered}. Change actor_options or add a node; "
            "or raise timeout if a node is still starting or a large index is being built"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy belongs to the connection of the process that unpickles it."""
        if isinstance(self.handle, ray.actor.ActorHandle):  # and not Ray Client's, which only its own pickler knows
            return _unpickled, (self.number, ray.cloudpickle.dumps(self.handle), self.options)  # type: ignore[no-untyped-call]
        return PoolActor, (self.number, self.handle, self.options)


def _unpickled(number: int, handle: bytes, options: Mapping[str, Any]) -> PoolActor:
    """Ray would wait for ever to unpickle a handle in a forked child. The child gets its error at first use."""
    return PoolActor(number, None if ray_was_inherited() else pickle.loads(handle), options)


PATIENCE_SECONDS = 2.0


def in_background(work: Callable[[], None], wait: bool) -> None:
    """Runs `work` on a thread of its own. With `wait`, this gives it a moment to finish, which is normally enough."""
    done = _thread.allocate_lock()
    done.acquire()

    def supervise() -> None:
        thread = threading.Thread(target=_while_connected, args=(work,), name="raykg-close", daemon=True)
        try:
            thread.start()
            thread.join()
        finally:
            done.release()

    # Starting a `threading.Thread` takes a lock that the interrupted code may hold. This way of starting one does not.
    with contextlib.suppress(RuntimeError):  # the interpreter is shutting down, and the actors will end with it
        _thread.start_new_thread(supervise, ())
        done.acquire(timeout=PATIENCE_SECONDS if wait else 0)


def _while_connected(work: Callable[[], None]) -> None:
    """Keeps `ray.shutdown()` from running in the middle of `work`, in the versions of Ray that have a lock for it."""
    with getattr(sys.modules.get("ray._private.worker"), "_connect_or_shutdown_lock", contextlib.nullcontext()):
        work()


class Call:
    """One call to the actor `member`, whose answer is Ray's reference `reply`.

    `who` is the actor as an error should name it. With a `future`, the result comes from that and not from Ray.
    """

    def __init__(self, member: PoolActor, who: str, reply: Any, future: Future[Any] | None = None) -> None:
        self.member, self.who, self._reply, self._future = member, who, reply, future

    def is_done(self) -> bool:
        """Whether `result` would return without waiting."""
        if self._future is None:
            return bool(ray.wait([self._reply], timeout=0, fetch_local=False)[0])
        return self._future.done()

    def result(self, deadline: Deadline) -> Any:
        """Waits for the answer. An exception in the actor is raised as Ray gives it, with its traceback.

        Raises:
            TimeoutError: If the deadline passes.
            ChannelLostError: If the actor died, or could not be reached.
        """
        if self._future is None:
            self.member.check_callable()
            # Not ray.get, which nothing can wake, and which changes or swallows what a signal handler raises.
            self._future = self._reply.future()
        if not deadline.wait_for(self._future, self.member.check_callable):
            raise TimeoutError(f"{self.who} did not answer within the loader's timeout")
        try:
            return self._future.result()
        except RayTaskError:
            raise
        except ActorUnschedulableError as error:
            raise RuntimeError(
                f"{self.who} is tied to a place that is gone or too small, so Ray will not start it. Make a new "
                f"loader with other actor_options. Ray says: {error}"
            ) from error
        except RayError as error:
            raise ChannelLostError(f"{self.who} was lost") from error


class Receiver:
    """Deals with replies as they arrive, on a thread of its own, so that the trainer's thread copies nothing."""

    def __init__(self) -> None:
        self._arrivals: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="raykg-receive", daemon=True)
        self._thread.start()

    def receive(self, reply: Future[Any], handle: Callable[[Any], Any]) -> Future[Any]:
        """A future whose result is `handle` of the reply."""
        handled: Future[Any] = Future()
        # Weak, or a reply that came after `close` would stay queued in a cycle with its callback, and keep the ring.
        queued = weakref.ref(self._arrivals)

        def arrive(arrived: Future[Any]) -> None:
            if (arrivals := queued()) is not None:
                arrivals.put((arrived, handle, handled))

        reply.add_done_callback(arrive)
        return handled

    def close(self) -> None:
        """Ends the thread, once it has dealt with the replies that have arrived."""
        self._arrivals.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while arrival := self._arrivals.get():
            _settle(*arrival)
            del arrival  # or the reply would stay in the object store until the next one came


def _settle(arrived: Future[Any], handle: Callable[[Any], Any], handled: Future[Any]) -> None:
    try:
        handled.set_result(handle(arrived.result()))
    except BaseException as error:
        handled.set_exception(error)

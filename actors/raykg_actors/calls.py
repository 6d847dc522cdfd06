"""One call to an actor, and the thread that copies far actors' replies into the ring."""

from __future__ import annotations

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, RayError, RayTaskError

from raykg_actors.channels import ChannelLostError
from raykg_actors.deadline import Deadline
from raykg_actors.member import Member


class Call:
    """One call to the actor `member`, whose answer is Ray's reference `reply`.

    `who` is the actor as an error should name it. With a `future`, the result comes from that and not from Ray.
    """

    def __init__(self, member: Member, who: str, reply: Any, future: Future[Any] | None = None) -> None:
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

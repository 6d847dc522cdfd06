"""The thread that copies far actors' replies into the ring."""

import gc
import weakref
from concurrent.futures import Future

import numpy as np
import pytest

from raykg_actors.calls import Receiver


@pytest.mark.parametrize("is_dropped_first", [False, True])
def test_a_reply_that_arrives_after_closing_does_not_keep_the_ring(is_dropped_first):
    receivers, reply, ring = [Receiver()], Future(), np.zeros(8)
    receivers[0].receive(reply, ring.fill)
    receivers[0].close()
    watched = weakref.ref(ring)
    gc.disable()  # it would hide a cycle
    try:
        if is_dropped_first:
            receivers.clear()
        reply.set_result(1)
        del receivers, reply, ring
        assert watched() is None
    finally:
        gc.enable()

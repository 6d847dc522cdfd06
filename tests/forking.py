"""Runs a function in a forked child."""

import multiprocessing


def in_forked_child(work, seconds=60):
    """What `work()` returns in a forked child, or the exception that it raises. A child that hangs fails the test."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run():
        try:
            sender.send(work())
        except Exception as error:
            sender.send(error)

    child = context.Process(target=run)
    child.start()
    sender.close()
    try:
        assert receiver.poll(seconds), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()

"""A training program that ends as its input says. It has no `with` and no `finally`, as careless programs have none.

python -m cluster.driver own|borrow POOL_FILE
"""

import select
import sys
from pathlib import Path

import ray

import raykg
from cluster.streams import SAMPLER, SMALL_RING, assert_undisturbed, endless, take
from helpers import eventually, process_of


def main(role, pool_file):
    replies, sys.stdout = sys.stdout, sys.stderr  # Ray prints its warnings to stdout
    ray.init(log_to_driver=False)
    if role == "own":
        loader = raykg.Loader(SAMPLER, num_actors=1, **SMALL_RING)
        pool_file.with_suffix(".part").write_bytes(ray.cloudpickle.dumps(loader.pool))
        pool_file.with_suffix(".part").rename(pool_file)
    else:
        assert eventually(pool_file.exists, 240)
        loader = raykg.Loader(SAMPLER, pool=ray.cloudpickle.loads(pool_file.read_bytes()), **SMALL_RING)
    batches = endless(loader)
    seen = take(batches, 1)
    print(process_of(loader.pool.actors[0]).pid, file=replies, flush=True)

    while not select.select([sys.stdin], [], [], 0.5)[0]:
        seen += take(batches, 1)
    if input() == "raise":
        raise ZeroDivisionError("in the trainer")
    assert_undisturbed(seen + take(batches, 10))
    restarts = loader.stats()["restarts"]
    loader.close()
    print(f"closed after {restarts} restarts", file=replies, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

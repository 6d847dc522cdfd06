import os
from unittest import mock


def quick_ray_train():
    """Within this context, Ray Train notices a report or a death at once, and starts one helper actor fewer."""
    return mock.patch.dict(os.environ, RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.1", RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0")

"""The Ray that a command runs on."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator

from raykg.cli.terminal import report
from raykg.local_ray import joined_or_local_ray

# A local Ray's workers have a throwaway home, so pyarrow must be told where it would have looked in the real one.
_CLOUD_SETTINGS = {
    "AWS_CONFIG_FILE": "~/.aws/config",
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "GOOGLE_APPLICATION_CREDENTIALS": "~/.config/gcloud/application_default_credentials.json",
}


@contextlib.contextmanager
def reported_ray() -> Iterator[None]:
    for variable, path in _CLOUD_SETTINGS.items():
        if os.path.exists(os.path.expanduser(path)):
            os.environ.setdefault(variable, os.path.expanduser(path))
    started = time.perf_counter()
    with joined_or_local_ray() as address:
        action = f"joined {address}" if address else "started on this machine, loopback only,"
        report("Ray", f"{action} in {time.perf_counter() - started:.1f} s")
        yield

"""`python with_parent.py SCRIPT [ARGUMENT ...]` runs a Python script, and ends it when its parent process ends."""

from __future__ import annotations

import os
import runpy
import sys
import threading
import time

_POLL_SECONDS = 0.2


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    del sys.argv[0]
    sys.path[0] = os.path.dirname(sys.argv[0])
    runpy.run_path(sys.argv[0], run_name="__main__")

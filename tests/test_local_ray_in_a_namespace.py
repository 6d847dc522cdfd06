"""A real local Ray with an empty home, in a network namespace that has only loopback, so nothing can get out."""

import os
import re
import shutil
import subprocess
import sys

import pytest

ISOLATED = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
PROGRAM = """
import os, pathlib, time
import raykg

class Actor:
    def home(self):
        return os.path.expanduser("~")

with raykg.joined_or_local_ray():
    import ray
    actor, task = ray.remote(Actor).remote(), ray.remote(lambda: Actor().home())
    print(Actor().home(), *ray.get([actor.home.remote(), task.remote()]))
    log = pathlib.Path(os.environ["RAY_TMPDIR"], "ray/session_latest/logs/dashboard.log")
    while "Usage reporting is disabled" not in log.read_text():  # which it says after looking for its cloud
        time.sleep(0.1)
"""


@pytest.mark.ray
@pytest.mark.slow
def test_the_home_is_the_users_and_only_loopback_is_contacted(tmp_path):
    if not all(map(shutil.which, ["unshare", "ip", "strace"])) or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs unshare, ip, strace and the privilege to make a network namespace")
    home, trace = tmp_path / "home", tmp_path / "trace"
    home.mkdir()
    kept = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment = {**kept, "HOME": str(home), "RAY_TMPDIR": os.environ["RAY_TMPDIR"], "RAY_ADDRESS": "local"}
    tracing = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=connect", "-o", trace]
    command = [*ISOLATED, *tracing, sys.executable, "-c", PROGRAM]
    assert subprocess.check_output(command, env=environment, text=True).split() == [str(home)] * 3
    assert not list(home.iterdir())
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', trace.read_text()))
    assert {"127.0.0.1"} <= addresses <= {"127.0.0.1", "::1"}

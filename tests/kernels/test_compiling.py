import os
import subprocess
import sys

PROGRAM = """
import sys
from raykg.kernels.bulk_draws import new_stream

print("ready", flush=True)
sys.stdin.read()
new_stream(1, 2)
print(len(new_stream.stats.cache_misses), "numba.np.linalg" in sys.modules)
"""


def test_of_processes_that_start_together_only_one_compiles_and_imports_the_compiler(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    processes = [subprocess.Popen([sys.executable, "-c", PROGRAM], env=environment, **pipes) for _ in range(2)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 2
    for process in processes:
        process.stdin.close()
    assert sorted(process.stdout.read() for process in processes) == ["0 False\n", "1 True\n"]
    assert [process.wait() for process in processes] == [0, 0]

import os
import subprocess
import sys
from pathlib import Path

import pytest

from hf_specsample.kernels.workers import emitter

# The lanes of a vector, and how Numba is told. The other tests cover this machine's own instructions.
CPUS = {
    "plain": (4, dict(NUMBA_CPU_NAME="generic")),
    "avx2": (8, dict(NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma,+f16c")),
    "pairs": (16, {}),
}
RUNNABLE = [cpu for cpu, (lanes, _) in CPUS.items() if lanes <= emitter.LANES]


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    """All at once, as each spends its time in the compiler."""

    def start(cpu):
        environment = os.environ | CPUS[cpu][1] | {"NUMBA_CACHE_DIR": str(tmp_path_factory.mktemp(cpu))}
        command = [sys.executable, "-m", "tests.kernels.elsewhere", cpu]
        output = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        return subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[2], **output)

    started = {cpu: start(cpu) for cpu in RUNNABLE}
    yield started
    for process in started.values():
        process.kill()
        process.communicate()


@pytest.mark.parametrize("cpu", RUNNABLE)
def test_every_worker_agrees_with_its_reference(cpu, processes):
    lanes, errors = processes[cpu].communicate()
    assert processes[cpu].returncode == 0, errors
    assert int(lanes) == CPUS[cpu][0] and "hf_specsample:" not in errors

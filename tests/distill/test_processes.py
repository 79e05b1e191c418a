import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

from tests.distill import launched


def test_two_processes_train_as_one_does(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # Without MPI, this is the flag that makes accelerate start several processes, on a CPU too.
    launch = f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}".split()
    command = [sys.executable, *launch, "-m", launched.__name__, str(tmp_path)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    alone = launched.train(tmp_path / "alone", 1)
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"rank{rank}.pt"), alone, atol=1e-5, rtol=1e-4)

"""A target sharded over two gloo ranks, which have different seeds, clocks and drafts."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import toys

from .rank import SAMPLED, TOKENS, exact_cases

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="torch was built without distributed")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Each rank's results, by case. The processes are slow to start, so they run all cases in one go."""
    folder = tmp_path_factory.mktemp("ranks")
    for name, model in zip(["target", "draft"], toys.pair(), strict=True):
        model.save_pretrained(folder / name)
    toys.tokenizer().save_pretrained(folder / "target")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    shared = dict(os.environ, WORLD_SIZE="2", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=loopback, CUDA_VISIBLE_DEVICES="")
    processes = []
    try:
        for rank in "01":
            with open(folder / f"{rank}.log", "w") as log:
                command = [sys.executable, "-m", "tests.runners.placement.rank", folder]
                environment = dict(shared, RANK=rank, LOCAL_RANK=rank)
                root = Path(__file__).parents[3]
                processes.append(subprocess.Popen(command, cwd=root, env=environment, stdout=log, stderr=log))
        statuses = [process.wait(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert statuses == [0, 0], "\n".join((folder / f"{rank}.log").read_text() for rank in "01")
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


def plain(seed=0, **kwargs):
    torch.manual_seed(seed)
    return toys.causal_lm().generate(**dict(toys.prompts(7), max_new_tokens=TOKENS) | kwargs).tolist()


def agreed(ranks, case):
    first, second = ({name: value for name, value in rank[case].items() if "seconds" not in name} for rank in ranks)
    assert first == second
    return first


@pytest.mark.parametrize("case", exact_cases())
def test_all_ranks_write_what_plain_generate_writes_for_the_first_seed(ranks, case):
    result = agreed(ranks, case)
    assert result["tokens"] == plain(**exact_cases()[case][0])
    assert result["fallback"] is None and result["accepted"]


@pytest.mark.parametrize("case", ["rejection", "block", "other lengths"])
def test_all_ranks_accept_and_reject_alike(ranks, case):
    result = agreed(ranks, case)
    assert 0 < result["accepted"] < result["drafted"] and result["new_tokens"] == TOKENS


def test_the_first_rank_decides_when_time_is_up(ranks):
    assert agreed(ranks, "rank 0 is late")["new_tokens"] == 1
    assert agreed(ranks, "rank 1 is late")["new_tokens"] == TOKENS


@pytest.mark.parametrize(
    ("case", "reason"), [("early exit", "sharded"), ("sharded draft", "sharded"), ("broken draft", "the draft failed")]
)
def test_a_draft_that_cannot_run_leaves_no_rank_waiting(ranks, case, reason):
    result = agreed(ranks, case)
    assert result["tokens"] == plain() and reason in result["fallback"]


def test_a_pipeline_is_left_to_stock_generate(ranks):
    result = agreed(ranks, "pipeline")
    assert result["tokens"] == plain() and "pipeline" in str(result["fallback"])


def test_data_parallel_ranks_stay_independent(ranks):
    for rank, results in enumerate(ranks):
        settings = dict(toys.prompts(5 + rank, seed=rank), **SAMPLED, max_new_tokens=TOKENS * (1 + rank))
        assert results["data parallel"]["tokens"] == plain(rank, **settings)

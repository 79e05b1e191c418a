import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_specsample.kernels import emitter, linear, threads, tiles
from hf_specsample.kernels.emitter import BFLOAT16

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def operands(rows, width, depth, dtype=torch.float32, transposed=False):
    generator = torch.Generator().manual_seed(rows + width)
    shapes = (rows, 2 * depth), (depth, width) if transposed else (width, depth), (width,)
    inputs, weight, bias = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    return inputs[:, ::2], weight, bias


def assert_agrees(inputs, weight, bias, transposed):
    actual = linear.product(inputs, weight, bias, transposed)
    expected = linear.reference(inputs.double(), weight.double(), None if bias is None else bias.double(), transposed)
    assert actual.dtype == weight.dtype
    torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(weight.dtype).eps, atol=5e-4)
    return actual


@pytest.mark.parametrize("transposed", [False, True], ids=["Linear", "Conv1D"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.integers(1, 14) | st.integers(40, 110), st.integers(16, 300), st.integers(16, 1200), st.booleans())
def test_any_shape_agrees_with_torch_and_rows_do_not_affect_each_other(dtype, transposed, rows, width, depth, biased):
    inputs, weight, bias = operands(rows, width, depth, dtype, transposed)
    bias = bias if biased else None
    torch.set_num_threads(1 + rows % 3)
    together = assert_agrees(inputs, weight, bias, transposed)
    torch.set_num_threads(1)
    assert torch.equal(linear.product(inputs[-1], weight, bias, transposed), together[-1])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_and_infinity_come_through(dtype):
    inputs, weight, _ = operands(3, 16, 64, dtype)
    inputs[0, 0], inputs[1, 0] = torch.nan, torch.inf
    output = linear.product(inputs, weight, None, False)
    assert output[0].isnan().all() and output[1].isinf().all() and output[2].isfinite().all()


@pytest.mark.skipif(emitter.LANES == 4, reason="it reads x86 vector instructions")
def test_bfloat16_is_widened_without_a_blend():
    @numba.njit
    def tile(address):
        tiles.add_dots(BFLOAT16, 4, (address, 64, address), address, address, (address, 64))

    tile.compile("(int64,)")
    code = tile.inspect_asm(tile.signatures[0])
    assert "vpslld" in code and "vpblend" not in code and "vblend" not in code


@pytest.mark.parametrize("openmp", [True, False])
def test_several_callers_at_once(monkeypatch, openmp):
    if not openmp:
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    torch.set_num_threads(2)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rows: assert_agrees(*operands(rows, 200, 300), False), range(1, 25)))


OTHER_CPU = """
import os, torch
from hf_specsample.kernels import emitter, linear
from tests.kernels.test_linear import assert_agrees, operands

torch.set_num_threads(2)
assert emitter.LANES == int(os.environ["LANES"])
for transposed in (False, True):
    for rows in range(1, 8):
        parts = operands(rows, 50, 100, torch.bfloat16, transposed)
        expected = assert_agrees(*parts, transposed)
print(linear._worker(torch.bfloat16, False).cache_hits)
if not os.fork():
    os._exit(linear.product(*parts, True).tolist() != expected.tolist())
assert os.wait()[1] == 0
"""


def test_a_cpu_without_extensions_a_forked_child_and_the_cache_on_disk(tmp_path):
    assert run_elsewhere(tmp_path, NUMBA_CPU_NAME="generic", LANES="4") == "0"
    assert run_elsewhere(tmp_path, NUMBA_CPU_NAME="generic", LANES="4") == "1"


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the other tests cover this CPU")
def test_a_cpu_with_avx2_alone(tmp_path):
    assert (
        run_elsewhere(tmp_path, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma,+f16c", LANES="8") == "0"
    )


def run_elsewhere(cache, **variables):
    environment = os.environ | variables | {"NUMBA_CACHE_DIR": str(cache)}
    result = subprocess.run(
        [sys.executable, "-c", OTHER_CPU], env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_paging_in_makes_a_mapped_weight_resident(tmp_path):
    size, path = 32 << 20, tmp_path / "weight"
    path.write_bytes(bytes(size))
    weight = torch.from_file(str(path), size=size // 2, dtype=torch.bfloat16).view(-1, 2048)
    before = psutil.Process().memory_info().rss
    linear.page_in(weight)
    assert psutil.Process().memory_info().rss - before > 0.9 * size

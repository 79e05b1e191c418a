from concurrent.futures import ThreadPoolExecutor

import numba
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_specsample.kernels import linear, threads
from hf_specsample.kernels.workers import emitter, tiles
from hf_specsample.kernels.workers.emitter import BFLOAT16

from .samples import DTYPES, checked_product, operands

any_shape = settings(derandomize=True, max_examples=25, deadline=None, database=None)


def assert_agrees_and_rows_are_independent(inputs, matrix, is_prompt):
    torch.set_num_threads(1 + len(inputs) % 3)
    together = checked_product(inputs, matrix, is_prompt)
    torch.set_num_threads(1)
    assert torch.equal(linear.product(inputs[-1], matrix, is_prompt=is_prompt), together[-1])


@pytest.mark.parametrize("form", ["Linear", "Conv1D", "int8"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@any_shape
@given(st.integers(1, 14) | st.integers(40, 110), st.integers(16, 300), st.integers(16, 1200), st.booleans())
def test_a_few_rows_of_any_shape(dtype, form, rows, width, depth, biased):
    assert_agrees_and_rows_are_independent(*operands(rows, width, depth, dtype, form, biased), False)


@pytest.mark.parametrize("form", ["Linear", "int8"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@any_shape
@given(st.integers(1, 14) | st.integers(60, 330), st.integers(32, 600), st.integers(1, 9), st.booleans())
def test_a_prompt_of_any_shape(dtype, form, rows, width, units, biased):
    assert_agrees_and_rows_are_independent(*operands(rows, width, 64 * units, dtype, form, biased), True)


@pytest.mark.parametrize("is_prompt", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_and_infinity_come_through(dtype, is_prompt):
    inputs, matrix = operands(3, 32, 64, dtype)
    inputs[0, 0], inputs[1, 0] = torch.nan, torch.inf
    output = linear.product(inputs, matrix, is_prompt=is_prompt)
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
        list(pool.map(lambda rows: checked_product(*operands(rows, 200, 300)), range(1, 25)))


def test_paging_in_makes_a_mapped_weight_resident(tmp_path):
    size, path = 32 << 20, tmp_path / "weight"
    path.write_bytes(bytes(size))
    weight = torch.from_file(str(path), size=size // 2, dtype=torch.bfloat16).view(-1, 2048)
    before = psutil.Process().memory_info().rss
    linear.page_in(weight)
    assert psutil.Process().memory_info().rss - before > 0.9 * size

import functools
import logging
import urllib.error
import urllib.request

import huggingface_hub
import pytest
import torch

from hf_specsample.runners import choice

from . import toys
from .logs import swallowed_errors

pytest.register_assert_rewrite("tests.oracle")


@pytest.fixture(autouse=True)
def keep_thread_count():
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


@pytest.fixture
def survived():
    """The log records of the errors that calls carried on after. Only a test that asks for this may cause any."""
    return []


@pytest.fixture(autouse=True)
def no_error_is_swallowed(request):
    """A call outlives a broken draft or kernel with the right tokens, so comparing tokens would not show one."""
    expected = "survived" in request.fixturenames
    with swallowed_errors(request.getfixturevalue("survived") if expected else []) as records:
        yield
    if records and not expected:
        pytest.fail(f"an error was swallowed: {logging.Formatter().format(records[0])}", pytrace=False)


@pytest.fixture(params=["stock", "modules", "cpu"])
def runner(request, monkeypatch):
    """The name of each runner in turn. It is the fastest on offer to a toy of `sizes`."""
    if request.param == "stock":
        monkeypatch.setattr(choice, "BACK_ENDS", ())
    elif request.param == "cpu":
        pytest.importorskip("numba")
    return request.param


@pytest.fixture
def sizes(runner):
    return dict(toys.WIDE, head_dim=64) if runner == "cpu" else {}


@functools.cache
def why_the_hub_is_out_of_reach():
    """Any answer, a refusal included, counts as within reach."""
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    try:
        urllib.request.urlopen(huggingface_hub.hf_hub_url("distilbert/distilgpt2", "config.json"), timeout=60).close()
    except urllib.error.HTTPError:
        return None
    except OSError as error:
        return str(error)
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and (reason := why_the_hub_is_out_of_reach()):
        pytest.skip(f"the Hub is out of reach ({reason})")

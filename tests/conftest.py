import huggingface_hub
import pytest
import torch


@pytest.fixture(autouse=True)
def keep_thread_count():
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub"):
        try:
            huggingface_hub.hf_hub_download("distilbert/distilgpt2", "config.json")
        except Exception as error:
            pytest.skip(f"the Hub is out of reach ({type(error).__name__})")

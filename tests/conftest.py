import pytest
import torch


@pytest.fixture(autouse=True)
def keep_thread_count():
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)

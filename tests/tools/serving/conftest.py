import pytest

from ... import toys
from .models import CONTEXT, TEMPLATE
from .running import started


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in zip(["target", "draft"], toys.pair(max_position_embeddings=CONTEXT), strict=True):
        model.save_pretrained(folder / name)
        toys.tokenizer(chat=True).save_pretrained(folder / name)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    models = ["--target", folder / "target", "--draft", folder / "draft"]
    with started(*models, "--chat-template", TEMPLATE, "--served-model-name", "toy", "org/other") as server:
        yield server

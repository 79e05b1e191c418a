import sys

import pytest
from transformers import dynamic_module_utils

from hf_specsample.tools.hub import contents, publish


@pytest.fixture(scope="package", autouse=True)
def modules_cache(tmp_path_factory):
    """transformers copies remote code here rather than into the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
        patch.setattr(sys, "path", list(sys.path))
        yield
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


@pytest.fixture(scope="package")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speculate")
    publish.write(contents.repository_files(str(folder)), folder)
    return folder

import ast
import re
import subprocess
import sys
from pathlib import Path

import transformers

import hf_specsample

PACKAGE = Path(hf_specsample.__file__).parent
# Each part may import only those before it.
ORDER = ["config", "stats", "memory", "notices", "compat", "atomic", "text", "prompts"]
ORDER += ["sampling", "kernels", "introspection", "models", "drafters", "graphs", "heads", "self_draft", "planning"]
ORDER += ["decoding", "checkpoints", "plugin", "loading", "serving", "bench", "distill", "demo", "hub", "cli"]


def imports(path):
    """The dotted names that a file imports, with relative ones resolved."""
    package = path.relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [
                *(package[: len(package) - node.level + 1] if node.level else ()),
                *filter(None, (node.module or "").split(".")),
            ]
            yield from ([*base, alias.name] for alias in node.names)


def test_imports_only_go_down():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports(path):
            if name[0] == PACKAGE.name and len(name) > 1 and name[1] in ORDER:
                assert ORDER.index(name[1]) <= ORDER.index(part), f"{path} imports {'.'.join(name)}"
            assert not (part == "sampling" and name[0] == "transformers"), path


def test_importing_changes_nothing_and_loads_no_extra():
    program = """
import os, sys, torch, transformers
def state():
    classes = [dict(vars(kind)) for kind in (transformers.GenerationMixin, torch.nn.Linear)]
    return classes, torch.get_num_threads(), dict(os.environ), torch.get_rng_state().tolist()
transformers.PreTrainedModel, transformers.AutoModelForCausalLM, transformers.AutoTokenizer
before, loaded = state(), set(sys.modules)
import hf_specsample
assert state() == before
assert not {"numba", "peft", "datasets", "matplotlib", "gradio"} & (set(sys.modules) - loaded)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def names_used(tree):
    """As an attribute, through a string or in an import."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isidentifier():
            yield node.value
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from [*node.module.split("."), *(alias.name for alias in node.names)]


def own_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", None)


def test_private_upstream_names_and_models_by_name_are_in_compat_alone():
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}
    del trees[PACKAGE / "compat.py"]
    ours = {name for tree in trees.values() for name in own_names(tree)}
    ours |= {"_replace", "_asdict", "_fields", "_answers", "_training", "_proj"}  # named tuples', folders, a suffix
    models, found = set(transformers.CONFIG_MAPPING) - {"bit"}, set()
    for path, tree in trees.items():
        names = {name for name in names_used(tree) if re.fullmatch(r"_[A-Za-z]\w*", name)} - ours
        names |= {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)} & models
        found |= {f"{path.relative_to(PACKAGE)}: {name}" for name in names}
    assert not found

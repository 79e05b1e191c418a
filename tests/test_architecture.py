import ast
import re
import subprocess
import sys
from pathlib import Path

import transformers

import hf_specsample

PACKAGE = Path(hf_specsample.__file__).parent
# From the ground up. A part may import those on its own floor and below.
FLOORS = [
    {"atomic", "config", "differences", "lazy", "location", "memory", "notices", "stats"},
    {"sampling"},
    {"kernels"},
    {"runners"},
    {"drafters"},
    {"engine"},
    {"plugin"},
    {"tools", "distill", "demo", "prompts"},
]
FLOOR_OF = {part: number for number, floor in enumerate(FLOORS) for part in floor}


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


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_every_part_has_a_floor():
    assert {part_of(path) for path in PACKAGE.rglob("*.py")} == {*FLOOR_OF, "__init__"}


def test_imports_only_go_down():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        for name in imports(path):
            if name[0] == PACKAGE.name:
                floor = FLOOR_OF.get(name[1] if name[1:] else None, FLOOR_OF["plugin"])  # as the public names are
                assert floor <= FLOOR_OF[part_of(path)], f"{path} imports {'.'.join(name)}"


def test_the_rules_and_the_kernels_know_no_models():
    for path in [*(PACKAGE / "sampling").rglob("*.py"), *(PACKAGE / "kernels").rglob("*.py")]:
        assert not {name[0] for name in imports(path)} & {"transformers", "peft", "accelerate"}, path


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
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", None)


def test_private_upstream_names_and_models_by_name_are_in_compat_alone():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE / "runners" / "compat"]
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in paths}
    ours = {name for tree in trees.values() for name in own_names(tree)}
    ours |= {"_replace", "_asdict", "_fields", "_answers", "_training", "_proj"}  # named tuples', folders, a suffix
    models, found = set(transformers.CONFIG_MAPPING) - {"bit"}, set()
    for path, tree in trees.items():
        names = {name for name in names_used(tree) if re.fullmatch(r"_[A-Za-z]\w*", name)} - ours
        names |= {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)} & models
        found |= {f"{path.relative_to(PACKAGE)}: {name}" for name in names}
    assert not found

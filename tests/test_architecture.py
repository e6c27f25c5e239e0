"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import re

from lmkit_cli.subcommands import SUBCOMMANDS

from lmkit.models.hf_layout import hf_layouts
from lmkit.registry import families
from tests.support import ROOT

SOURCE = ROOT / "lmkit"
DEVICE_KNOWLEDGE = (
    r"\.is_(cpu|cuda|mps)\b|torch\.(_[^\W_]|ops\.|cuda\.|mps\.|backends\.)|platform\."
)


def nodes_outside(*folders):
    inside = {path for folder in folders for path in (SOURCE / folder).rglob("*.py")}
    for path in sorted(set(SOURCE.rglob("*.py")) - inside):
        yield from ((path.name, node) for node in ast.walk(ast.parse(path.read_text("utf-8"))))


def comparisons_with(names, *folders):
    return [
        f"{file}: {ast.unparse(node)}"
        for file, node in nodes_outside(*folders)
        if isinstance(node, ast.Compare)
        and any(isinstance(part, ast.Constant) and part.value in names for part in ast.walk(node))
    ]


def test_only_a_family_compares_its_name():
    names = [*families.entries(), *hf_layouts()]
    assert comparisons_with(names, "models/families") == []


def test_only_kernels_and_the_runtime_know_a_device():
    assert comparisons_with(["cpu", "cuda", "mps"], "kernels", "runtime") == []
    used = {
        ast.unparse(x)
        for _, x in nodes_outside("kernels", "runtime")
        if isinstance(x, ast.Attribute)
    }
    assert [each for each in used if re.search(DEVICE_KNOWLEDGE, each)] == []


def test_commands_holds_the_subcommands_alone():
    modules = {path.stem for path in (SOURCE / "commands").glob("[a-z]*.py")}
    assert modules == set(SUBCOMMANDS)


def test_the_manual_names_every_package_and_only_real_files():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    assert all(f"`{path.parent.name}/`" in page for path in SOURCE.glob("*/__init__.py"))
    assert all((SOURCE / name).exists() for name in re.findall(r"`([\w/]+\.py)`", page))

"""Rules for the tree itself."""

import ast
import importlib
import re
import shutil
import subprocess
import sys

import pytest

import turnstate
from tests.support.paths import ROOT

SOURCE = ROOT / "src" / "turnstate"


def test_no_test_module_imports_another():
    for path in (ROOT / "tests").rglob("*.py"):
        imports = [
            x for x in ast.walk(ast.parse(path.read_bytes())) if isinstance(x, ast.ImportFrom)
        ]
        names = [f"{node.module}.{name.name}" for node in imports for name in node.names]
        assert not [name for name in names if re.match(r"tests\b.*\.test_", name)], path


@pytest.mark.parametrize("folder", ["run", "conversation", "outcome", "driver", "journal"])
def test_a_vendors_words_stay_in_the_protocols(folder):
    words = r'mcp_approval|computer_call|cache_control|num_ctx|context_management|"background"'
    assert not [
        x for x in (SOURCE / folder).rglob("*.py") if re.search(words, x.read_text("utf-8"))
    ]


def test_the_machines_are_found_when_it_is_installed_under_a_folder_named_src(tmp_path):
    installed = shutil.copytree(SOURCE, tmp_path / "src" / "turnstate")
    shutil.copytree(ROOT / "machines", installed / "machines")
    code = "import turnstate as t; print(t.load_machine('chat').spec.name, t.__file__)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=installed.parent, text=True)
    assert printed.split(maxsplit=1) == ["chat", f"{installed / '__init__.py'}\n"]


def test_every_name_in_the_stub_is_public_and_loads():
    listed = re.findall(r" as (\w+)", (SOURCE / "__init__.pyi").read_text("utf-8"))
    assert sorted(listed) == turnstate.__all__ == dir(turnstate)
    assert [getattr(turnstate, name).__name__ for name in listed] == listed
    assert not hasattr(turnstate, "Owner")


@pytest.mark.skipif(sys.platform == "win32", reason="The benchmarks need a Unix.")
@pytest.mark.parametrize("name", sorted(x.stem for x in (ROOT / "benchmarks").glob("[!_]*.py")))
def test_a_benchmark_can_be_imported(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__

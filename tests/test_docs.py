"""Consistency of the docs with the code, and the modules that importing the package loads."""

import ast
import inspect
import re
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest

import scil_imitation
import scil_imitation.atari

ROOT = Path(__file__).parents[1]
PACKAGE_ROOT = ROOT / "scil_imitation"
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md")]
API_SIGNATURES = re.findall(
    r"^\| `([\w.]+)\((.*?)\)`", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.MULTILINE
)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8").lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def list_architecture_paths():
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    return set(re.findall(r"`([\w/]+(?:/|\.py))`", text))


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in list_anchors(target)


def test_architecture_names_every_package():
    packages = {
        f"{path.parent.relative_to(PACKAGE_ROOT).as_posix()}/"
        for path in PACKAGE_ROOT.glob("*/**/__init__.py")
    }
    top_level_modules = {path.name for path in PACKAGE_ROOT.glob("[!_]*.py")}
    assert "data/readers/" in packages
    assert packages | top_level_modules <= list_architecture_paths()


@pytest.mark.parametrize("path", sorted(list_architecture_paths()))
def test_architecture_path_exists(path):
    assert (PACKAGE_ROOT / path).exists() or (ROOT / path).exists()


def test_api_reference_lists_every_public_name():
    names = {name.split(".")[0] for name, _ in API_SIGNATURES}
    assert names == {*scil_imitation.__all__, "atari"}


@pytest.mark.parametrize(
    ("name", "arguments"), API_SIGNATURES, ids=[name for name, _ in API_SIGNATURES]
)
def test_api_reference_matches_signature(name, arguments):
    member = attrgetter(name)(scil_imitation)
    actual = inspect.signature(member.__init__ if isinstance(member, type) else member).parameters
    documented = ast.parse(f"lambda {arguments.removesuffix('...')}: 0").body[0].value.args
    names = [argument.arg for argument in documented.args + documented.kwonlyargs]
    assert [key for key in actual if key in names] == names
    required_count = len(documented.args) - len(documented.defaults)
    defaults = [None] * required_count + documented.defaults + documented.kw_defaults
    for key, default in zip(names, defaults, strict=True):
        expected = ast.literal_eval(default) if default else inspect.Parameter.empty
        assert actual[key].default == expected


def test_import_skips_slow_and_benchmark_dependencies():
    code = "import sys; from scil_imitation import SCILBC; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"av", "benchmarks", "datasets", "ray", "sacred", "sklearn"} & set(modules)

"""The manual's links lead somewhere, and its API reference matches the code."""

import inspect
import pkgutil
import re

import pytest
from helpers import ROOT

import mcua_jax

README = ROOT / "README.md"
MANUAL = [README, *sorted(ROOT.glob("docs/*.md"))]
SUBPACKAGES = "bayes|evaluation|kernels|models|patterns|tiling|training|uncertainty"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        file, _, anchor = target.partition("#")
        if ":" not in file:
            yield (page.parent / file).resolve() if file else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def reference():
    """The names in the first column of the API reference, each with its arguments if it is shown as a call."""
    cells = re.findall(r"^\| (`.*?) \|", prose(ROOT / "docs/api.md"), re.MULTILINE)
    return dict(re.findall(r"`([\w.]+)(\(.*?\))?`", " ".join(cells)))


def resolve(name):
    return pkgutil.resolve_name(f"mcua_jax.{name}")


def shown_names():
    """What the manual and the examples import or name, relative to the package."""
    for file in (*MANUAL, *ROOT.glob("examples/*.py")):
        text = file.read_text()
        for module, names in re.findall(r"^from mcua_jax\.?([\w.]*) import (.+)", text, re.MULTILINE):
            yield from (f"{module}.{name}".lstrip(".") for name in names.split(", "))
        yield from re.findall(r"(?:`|= |\()mcua_jax\.([\w.]+)", text)
        yield from re.findall(rf"`((?:{SUBPACKAGES})\.(?!py`|md`)[\w.]+)", text)


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    assert set(MANUAL) - {README} <= {file for file, _ in links(README)}


def test_every_public_name_is_in_the_reference():
    methods = [f"Model.{name}" for name, item in vars(mcua_jax.Model).items() if name[0] != "_" and callable(item)]
    unlisted = {*mcua_jax.__all__, *methods, *shown_names()} - set(reference())
    assert not [name for name in unlisted if not inspect.ismodule(resolve(name))]


def test_every_name_in_the_reference_exists_with_those_arguments():
    for name, arguments in reference().items():
        item = resolve(name)
        if arguments:
            parameters = [parameter for parameter in inspect.signature(item).parameters if parameter != "self"]
            assert arguments == f"({', '.join(parameters)})", name

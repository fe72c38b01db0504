"""Every example in a docstring runs, and every public function has one."""

import doctest
import importlib
import inspect
import pkgutil
import re
import shlex
import shutil

import numpy as np
import pytest
import tifffile
from helpers import ROOT, write_images

import mcua_jax
from mcua_jax.cli.main import main
from mcua_jax.data import synthetic

PACKAGE = ROOT / "mcua_jax"
WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in PACKAGE.rglob("*.py")
    if ">>> " in path.read_text()
)
# All that these modules define is public, unless its name starts with an underscore.
PUBLIC_MODULES = (
    "tiling patterns model evaluation.metrics training.optimiser kernels "
    "bayes.chains bayes.laplace bayes.posterior bayes.samplers bayes.swag models.bags models.losses "
    "models.backbone models.branch models.context models.head models.layers models.planes "
    "uncertainty.combiners uncertainty.gate uncertainty.risk_control uncertainty.scores uncertainty.temperature"
)


@pytest.fixture(scope="module")
def workspace(demo, tmp_path_factory):
    """What the examples refer to: the demo's run, class folders of new images, and a slide."""
    folder = tmp_path_factory.mktemp("examples")
    shutil.copytree(demo.folder, folder / "runs/demo")
    write_images(folder / "images", first_seed=1000)
    for number, file in enumerate(sorted(folder.glob("images/sparse/*"))):
        file.rename(file.with_stem(str(number)))
    tifffile.imwrite(folder / "slide.tif", np.asarray(synthetic.draw(1, 0, (192, 128))), tile=(64, 64))
    return folder


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_of_a_module(name, workspace, monkeypatch):
    """What a module's own docstring defines, the examples of its functions may use."""
    monkeypatch.chdir(workspace)
    module, runner, defined = importlib.import_module(name), doctest.DocTestRunner(), {}
    for test in doctest.DocTestFinder().find(module):
        test.globs |= defined
        runner.run(test, clear_globs=False)
        defined = test.globs if test.name == name else defined
    assert runner.tries and not runner.failures


def public_functions():
    yield from (getattr(mcua_jax, name) for name in mcua_jax.__all__)
    yield from (function for name, function in vars(mcua_jax.Model).items() if name[0] != "_")
    for module in (importlib.import_module(f"mcua_jax.{name}") for name in PUBLIC_MODULES.split()):
        members = (item for name, item in vars(module).items() if name[0] != "_")
        yield from (item for item in members if getattr(item, "__module__", None) == module.__name__)
    manual = "".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    for name in re.findall(r"`((?:models|training|bayes|uncertainty|evaluation|kernels|tiling)\.[\w.]+)`", manual):
        if not name.endswith((".py", ".md")):
            yield pkgutil.resolve_name(f"mcua_jax.{name}")


def test_every_public_function_has_an_example():
    functions = [function for function in public_functions() if inspect.isfunction(function)]
    assert len(functions) > 60
    assert not [function.__qualname__ for function in functions if ">>> " not in (function.__doc__ or "")]


@pytest.mark.slow
def test_the_tutorial_goes_from_a_run_to_a_latex_table(demo, tmp_path, monkeypatch, registries):
    shutil.copytree(demo.folder, tmp_path / "runs/demo")
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/tutorial-sampler.md").read_text()
    (tmp_path / "snapshots.py").write_text(*re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        assert main(shlex.split(line)[1:]) == 0, line
    table = (tmp_path / "tables/comparison.tex").read_text()
    assert table.count("hot / entropy & 1 & $") == 2 and r"Difference from mc\_dropout / std" in table


@pytest.mark.slow
def test_the_examples_of_the_librarys_page(workspace, monkeypatch, capsys):
    monkeypatch.chdir(workspace)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL)
    exec("\n".join(examples), {})
    assert capsys.readouterr().out.splitlines()[:2] == ["['sparse', 'crowded']", "sparse"]

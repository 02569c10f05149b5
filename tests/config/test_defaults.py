"""Recipes that build on others, and the limits of a recipe."""

import pytest

from miles.config.recipe import MAX_RECIPE_BYTES
from miles.errors import ConfigError
from miles.launch.request import read_request

FAST = "optim: {lr: 0.5}\n"


@pytest.fixture
def read(tmp_path):
    """Saves the files, and reads the first as the recipe."""

    def read(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        request = read_request(tmp_path / next(iter(files)), [])
        request.problems.raise_any()
        return request.config

    return read


@pytest.mark.parametrize(
    "files",
    [
        {"r.yml": "defaults: [b]", "b.yaml": FAST},
        {"r.v2.YAML": "defaults: [b]", "b.yml": FAST},
        {"r": "defaults: b.yml", "b.yml": FAST},
        {"own/r.yaml": "defaults: [../base/b]", "base/b.yaml": "defaults: [c]", "base/c.yaml": FAST},
        {"r.yaml": "defaults: [data/b]", "data/b.yaml": FAST},
        {"r.yaml": "defaults: [_self_, b]\noptim: {lr: 1}", "b.yaml": FAST},
        {"r.yaml": "defaults: [a, b]", "a.yaml": "defaults: [c]", "b.yaml": "defaults: [c]", "c.yaml": FAST},
        {"quickstart.yaml": "defaults: [quickstart]\n" + FAST},
        {"r.yaml": "defaults:\n" + FAST},
        {"r.yaml": "defaults: [{optim: fast}, {optional run: none}]", "optim/fast.yaml": "lr: 0.5"},
        {"r.yaml": "defaults: [b@optim]", "b.yaml": "lr: 0.5"},
        {"r.yaml": "defaults: [{rates: b}]", "rates/b.yaml": "# @package optim\nlr: 0.5"},
        {"r.yaml": "defaults: [b, {override optim: y}]", "b.yaml": "defaults: [{optim: x}]", "optim/y.yaml": "lr: 0.5"},
    ],
)
def test_a_recipe_finds_what_it_builds_on(read, files):
    assert read(files).optim.lr == 0.5


def test_a_recipe_in_another_folder_finds_the_files_beside_it(read, tmp_path):
    config = read({"own/r.yaml": "defaults: [../base/b]", "base/b.yaml": "data: {path: p.csv}", "base/p.csv": ""})
    assert config.data.path == f"{tmp_path}/base/p.csv"


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
DOUBLING = {f"{n}.yaml": f"defaults: ['{n + 1}', '{n + 1}']" for n in range(40)} | {"40.yaml": FAST}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.yaml": "defaults: [b]", "b.yaml": "defaults: [a]"}, r"cycle \(a.yaml -> b.yaml -> a.yaml\)"),
        ({"a.yaml": "defaults: [a]"}, "cycle"),
        ({"a.yaml": "defaults: [b]"}, 'no recipe "b"'),
        ({"a.yaml": "defaults: [[b]]"}, "not understood"),
        ({"a.yaml": "defaults: [b]", "b.yaml": "run:\n\tsteps: 1"}, "b.yaml is not a readable recipe"),
        (
            {"a.yaml": "defaults: [b]", "b.yaml": "#" * (MAX_RECIPE_BYTES + 1)},
            "b.yaml is over a recipe's limit of 1 MiB",
        ),
        ({"a.yaml": ALIASES}, "limit of 10,000 values"),
        ({"a.yaml": "run: &a [*a]"}, "nested too deeply"),
        ({"a.yaml": "run: " + "[" * 5000}, "nested too deeply"),
        (DOUBLING, "more than 100 recipes"),
    ],
)
def test_a_recipe_that_cannot_be_built_names_its_fault(read, files, message):
    with pytest.raises(ConfigError, match=message):
        read(files)

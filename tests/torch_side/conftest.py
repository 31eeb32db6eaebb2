import textwrap

import pytest
import yaml


@pytest.fixture
def compare(cli, tmp_path):
    """Run a small case through `align run --json`, in `tmp_path / "run"`. A `patch` is the body of its function."""

    def run(model, candidate, *, reference=None, train=None, **sections):
        sides = {"reference": reference or {}, "candidate": candidate}
        sides = {name: {"backend": "megatron", "device": "cpu", **side} for name, side in sides.items()}
        for name, side in sides.items():
            if "patch" in side:
                file = tmp_path / f"{name}.py"
                file.write_text("def patch(model):\n" + textwrap.indent(textwrap.dedent(side["patch"]), "    "))
                side["patch"] = str(file)
        case = {
            "model": {"num_hidden_layers": 2, **model},
            "data": {"length": 21},
            "train": {"steps": 2, **(train or {})},
            **sections,
            "sides": sides,
        }
        path = tmp_path / "case.yaml"
        path.write_text(yaml.safe_dump(case, sort_keys=False))
        return cli("run", path, "--no-baseline", "--json", "--out", tmp_path / "run").json

    return run


@pytest.fixture
def places():
    """Where a diverged result's findings are."""

    def of(result):
        assert result["verdict"] == "diverged", result["error"]
        return [(finding["phase"], finding["name"]) for finding in result["findings"]]

    return of

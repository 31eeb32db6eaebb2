import textwrap

import pytest
import yaml


@pytest.fixture
def compare(cli, tmp_path):
    """Run a small case through `align run --json`. A side's `patch` is the body of its function."""

    def run(model, reference, candidate, **sections):
        sides = {"reference": dict(reference), "candidate": dict(candidate)}
        for name, side in sides.items():
            if "patch" in side:
                file = tmp_path / f"{name}.py"
                file.write_text("def patch(model):\n" + textwrap.indent(textwrap.dedent(side["patch"]), "    "))
                side["patch"] = str(file)
        case = {"model": {"num_hidden_layers": 2, **model}, "data": {"length": 21}, "train": {"steps": 2}}
        path = tmp_path / "case.yaml"
        path.write_text(yaml.safe_dump({**case, **sections, "sides": sides}, sort_keys=False))
        return cli("run", path, "--no-baseline", "--json", "--out", tmp_path / "run").json

    return run

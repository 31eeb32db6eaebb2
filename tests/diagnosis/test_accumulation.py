"""A gradient buffer that the capture saw being overwritten."""

import pytest

SEEN = {"accumulation": "overwritten"}


@pytest.mark.parametrize(
    ("kind", "seen", "side"),
    [
        ("grad", [0], "torch"),
        ("grad", [1], "paddle"),
        ("grad", [0, 1], None),
        ("grad", [], None),
        ("weight", [0], None),
    ],
)
def test_it_explains_a_gradient_that_one_side_alone_overwrote(scene, kind, seen, side):
    scene.add(kind, "m.weight", scene.normal(16, 8), scene.normal(16, 8))
    for index in seen:
        scene.dumps[index].settings["m.weight"] = SEEN
    cause = scene.cause()
    assert (cause.kind == "accumulation", cause.side) == (side is not None, side)

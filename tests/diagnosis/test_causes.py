"""Each hypothesis names a difference that was built to fit it, through the noise of each precision."""

import numpy as np
import pytest

from alignment.dump.dtypes import decode, encode
from alignment.dump.keys import Key
from alignment.dump.model import Piece

pytestmark = pytest.mark.filterwarnings("error")


def bf16(values):
    return decode(encode(values, "bfloat16"), "bfloat16").astype(np.float64)


def times(values, index, factor):
    changed = values.copy()
    changed[index] *= factor
    return changed


def plus(values, index, amount):
    changed = values.copy()
    changed[index] += amount
    return changed


def by_head(values, order):
    return values.reshape(2, 24, -1, len(order))[..., order].reshape(values.shape)


CHANGES = {
    "factor": (lambda a: 3 * a, "factor", "paddle is 3 times torch"),
    "sign": (lambda a: -a, "sign", "reversed"),
    "zero": (lambda a: 0 * a, "zero", "zero on paddle"),
    "offset": (lambda a: a - 0.5, "offset", "paddle is torch minus 0.5"),
    "shift": (lambda a: np.pad(a, ((0, 0), (1, 0), (0, 0)))[:, :-1], "shift", "at t-1"),
    "halves": (lambda a: np.roll(a, 16, -1), "permutation", "the two halves are swapped"),
    "reverse": (lambda a: a[..., ::-1], "permutation", "reversed"),
    "interleaved": (
        lambda a: by_head(a, [0, 2, 4, 6, 1, 3, 5, 7]),
        "permutation",
        "interleaved on torch, half-split on paddle, within each block of 8",
    ),
    "part of each head": (
        lambda a: by_head(a, [*range(8), 8, 12, 9, 13, 10, 14, 11, 15]),
        "permutation",
        "half-split on torch, interleaved on paddle, within each block of 16, from 8 to 15",
    ),
    "shuffle": (lambda a: a[..., np.random.default_rng(1).permutation(32)], "permutation", "channels in another"),
    "reshape": (lambda a: a.swapaxes(0, 1).reshape(a.shape), "transpose", "a reshape stands"),
    "element": (lambda a: plus(a, (1, 7, 3), 0.5), "elements", "one element, [1, 7, 3]"),
    "padding": (lambda a: plus(a, np.s_[0, 20:], 1), "padding", "confined to padding"),
    "position": (lambda a: times(a, np.s_[:, 23], 0), "tokens", "position 23, where paddle is zero"),
    "channels": (lambda a: times(a, np.s_[..., 8:16], 2), "channels", "8 to 15, where paddle is 2 times torch"),
    "clamp": (lambda a: np.minimum(a, 1.5), "clamp", "clamped above at 1.5"),
    "row factors": (lambda a: a * np.linspace(0.5, 2, 24)[:, None], "row-factors", "0.5 to 2"),
    "channel factors": (lambda a: a * np.linspace(0.5, 2, 32), "channel-factors", "each channel is scaled"),
    "channel offsets": (lambda a: a + np.linspace(-2, 2, 32), "offset", "each channel"),
    "noise": (lambda a: a + 0.3 * np.random.default_rng(1).standard_normal(a.shape), "unknown", "elements differ"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_values_is_named(scene, change):
    apply, kind, words = CHANGES[change]
    scene.batch()
    a = scene.normal(2, 24, 32)
    scene.add("output", "m", a, apply(a))
    cause = scene.cause()
    assert (cause.kind, cause.side) == (kind, None), cause
    assert words in cause.text


def test_a_tiny_factor_is_given_with_all_its_digits(lifted):
    a = lifted.normal(2, 24, 32)
    lifted.add("output", "m", a, a * (1 + 1e-6))
    assert "paddle is 1.000001 times torch" in lifted.cause().text


def test_a_factor_that_is_a_ratio_of_token_counts_is_named(wide):
    counted = wide.batch()
    wide.add("output_grad", "m", 0.1 * counted, 0.1 * counted * 34 / 33)
    assert "N/(N-1) for the N = 34 labelled tokens in the microbatch" in wide.cause().text


def test_a_factor_that_is_a_ratio_of_settings_blames_the_setting(scene):
    scene.settings("m", {"route_scale": 2.5}, {"route_scale": 1.0})
    a = scene.normal(2, 24, 32)
    scene.add("output", "m", a, a / 2.5)
    assert scene.cause().text == "route_scale: 2.5 on torch, 1 on paddle; the result is in that ratio"


def test_the_ratio_of_two_scalars_is_no_cause(wide):
    wide.add("loss", "loss", 5.123, 5.456, micro=None)
    assert wide.cause("loss").kind == "unknown"


@pytest.mark.parametrize("shape", [(16, 16), (16, 24)])
def test_a_transposed_weight(scene, shape):
    a = scene.normal(*shape)
    scene.add("weight", "m.weight", a, a.T)
    assert scene.cause().kind == "transpose"


def test_another_shape_is_not_called_a_transpose_unless_the_values_are(scene):
    scene.add("weight", "m.weight", scene.normal(16, 24), scene.normal(24, 16))
    assert scene.cause().text == "shape: [16, 24] on torch, [24, 16] on paddle"


@pytest.mark.parametrize("side", ["torch", "paddle"])
@pytest.mark.parametrize("scale", [1, 0.37])
def test_rounding_to_bf16_names_the_side_that_did_it(wide, side, scale):
    a = wide.normal(4, 24, 32)
    values = (scale * a, scale * bf16(a))
    wide.add("output_grad", "m", *(values if side == "paddle" else values[::-1]), exact=True)
    cause = wide.cause()
    assert (cause.kind, cause.side) == ("narrow-dtype", side)
    assert "bfloat16" in cause.text


def test_a_round_number_is_not_called_rounded(lifted):
    lifted.add("output_grad", "m", np.full((2, 24), 0.999), np.ones((2, 24)), exact=True)
    assert lifted.cause().kind == "factor"


def test_the_narrower_dtype_of_a_weight_is_at_fault(lifted):
    lifted.add("weight", "m.weight", lifted.normal(4))
    key = Key(1, None, "weight", "m.weight")
    lifted.dumps[0].tensors[key] = lifted.tensor(key, lifted.normal(4), "bfloat16")
    cause = lifted.cause()
    assert (cause.text, cause.side) == ("dtype: bfloat16 on torch, float64 on paddle", "torch")


def test_the_first_nan_is_placed(scene):
    a = scene.normal(2, 24, 8)
    scene.add("output", "m", a, times(a, np.s_[1, 5:, 2], np.nan))
    cause = scene.cause()
    assert (cause.kind, cause.side) == ("nonfinite", "paddle")
    assert "NaN first at [1, 5, 2] (19 of 384" in cause.text


def test_an_absent_gradient_names_its_side(lifted):
    lifted.add("input_grad", "m", lifted.normal(2, 24, 8))
    lifted.dumps[0].tensors.clear()
    assert lifted.cause().text == "no gradient on torch, where paddle has one"


def test_both_lengths_are_named(lifted):
    lifted.add("batch", "input_ids", np.ones((2, 60), int), np.ones((2, 58), int))
    assert lifted.cause("batch").text == "padded length: 60 on torch, 58 on paddle"


def _on_two_ranks(scene, key, first, second, offset=None, summand=0):
    tensor, other = scene.tensor(key, first), scene.tensor(key, second).pieces[0]
    piece = Piece(other.shape, offset or other.offset, other.storage, rank=1, summand=summand)
    if offset or summand:
        tensor.shape = tuple(int(n) for n in np.add(piece.offset, piece.shape))
        tensor.pieces.append(piece)
    else:
        tensor.copies.append((tensor.pieces[0], piece))
    return tensor


def test_copies_that_add_up_were_never_reduced(scene):
    key, shares = Key(1, None, "grad", "m.weight"), scene.normal(2, 64)
    scene.add("grad", key.name, shares.sum(0))
    scene.dumps[1].tensors[key] = _on_two_ranks(scene, key, *shares)
    cause = scene.cause()
    assert (cause.kind, cause.side) == ("reduction", "paddle")
    assert "ranks 0 and 1 differ, and add up to torch's value" in cause.text


def test_one_bad_copy_names_its_rank(scene):
    key, a = Key(1, None, "grad", "m.weight"), scene.normal(64)
    scene.add("grad", key.name, a)
    scene.dumps[0].tensors[key] = _on_two_ranks(scene, key, a, scene.normal(64))
    cause = scene.cause()
    assert (cause.kind, cause.side) == ("copies", "torch")
    assert cause.text.endswith("except rank 1")


def test_one_ranks_share_of_a_sum(scene):
    key, shares = Key(1, None, "grad", "m.weight"), scene.normal(2, 64)
    scene.add("grad", key.name, shares[1])
    scene.dumps[0].tensors[key] = _on_two_ranks(scene, key, *shares, summand=1)
    assert "only the share that rank 1 holds on torch" in scene.cause().text


def test_shards_that_were_cut_from_each_ranks_own_share(scene):
    summed, key = Key(1, 0, "input_grad", "m.rope"), Key(1, 0, "output_grad", "m.proj")
    shares, rest = scene.normal(2, 2, 24, 1, 8), scene.normal(2, 24, 16)
    scene.add(summed.kind, summed.name, shares.sum(0))
    scene.dumps[0].tensors[summed] = _on_two_ranks(scene, summed, *shares, summand=1)
    first, second, total = (np.concatenate([rest, each[:, :, 0]], -1) for each in (*shares, shares.sum(0)))
    scene.add(key.kind, key.name, total)
    scene.dumps[0].tensors[key] = _on_two_ranks(scene, key, first[:, :12], second[:, 12:], offset=(0, 12, 0))
    cause = scene.cause()
    assert (cause.kind, cause.side) == ("reduction", "torch")
    assert "in channels 16 to 23, each rank of torch has only its own share of m.rope's input_grad" in cause.text


def test_a_difference_in_one_ranks_shard(scene):
    key, a = Key(1, None, "grad", "m.weight"), scene.normal(32, 16)
    scene.add("grad", key.name, a)
    scene.dumps[1].tensors[key] = _on_two_ranks(scene, key, a[:16], 2 * a[16:], offset=(16, 0))
    assert scene.cause().text == "confined to the shard that rank 1 holds on paddle, where paddle is 2 times torch"


def test_a_difference_in_one_experts_tokens(scene):
    scores, a = scene.normal(2, 24, 8), scene.normal(2, 24, 16)
    choice = np.argsort(-scores)[..., :2]
    scene.add("scores", "moe.gate", scores)
    scene.add("choice", "moe.gate", choice)
    scene.add("output", "moe.experts", a, a + (choice == 3).any(-1, keepdims=True) * scene.normal(2, 24, 16))
    assert scene.cause("moe.experts").text == "confined to the tokens routed to expert 3"


def test_gradients_of_some_experts_only(lifted):
    for expert in range(4):
        a = lifted.normal(8, 8)
        lifted.add("grad", f"layers.1.experts.{expert}.up.weight", a, a * (3 if expert > 1 else 1))
    assert lifted.cause("layers.1.experts").text.endswith("3 times torch; only in experts 2 to 3 of 4")


def test_one_member_of_a_list_says_nothing_of_the_others(lifted):
    for member in (0, 2):
        a = lifted.normal(8, 8)
        lifted.add("grad", f"layers.1.mlp.{member}.weight", a, a * 3)
    assert lifted.cause("layers.1.mlp.0").text.endswith("3 times torch")


def test_a_term_that_was_left_out(scene):
    shared = scene.add("output", "m.shared", scene.normal(2, 24, 16))
    routed = scene.add("output", "m.routed", scene.normal(2, 24, 16))
    x = scene.add("input", "m", scene.normal(2, 24, 16))
    scene.add("output", "m", x + routed + shared, x + routed)
    assert scene.cause().text == "paddle is torch minus the output of m.shared"


def test_the_wrong_tensor_was_passed_on(scene):
    before = scene.add("input", "norm", scene.normal(2, 24, 16))
    after = scene.add("output", "norm", scene.normal(2, 24, 16))
    scene.add("input", "m", after, before)
    assert scene.cause("model").text == "paddle uses the input of norm, and torch the output of norm"


def test_a_gradient_that_was_not_cleared(scene):
    first, second = scene.add("grad", "m.weight", scene.normal(8, 8)), scene.normal(8, 8)
    scene.add("grad", "m.weight", second, second + first, step=2)
    assert scene.cause().text == "paddle is torch plus the same tensor of step 1"


def test_a_setting_is_blamed_only_if_it_could_matter(scene):
    scene.add("output", "m", scene.normal(2, 24, 16), scene.normal(2, 24, 16))
    scene.settings("m", {"softmax_scale": 0.1}, {"softmax_scale": 0.1 + 1e-9})
    assert scene.cause().kind == "unknown"
    scene.settings("m", {"softmax_scale": 0.1}, {"softmax_scale": 0.2})
    assert "softmax_scale: 0.1 on torch, 0.2 on paddle (declared; not confirmed" in scene.cause().text

"""Hypotheses that recompute a module from its recorded inputs."""

import math

import numpy as np
import pytest

from alignment.compare.explain import flip_margins
from alignment.dump.dtypes import decode, encode
from alignment.dump.keys import Key

pytestmark = pytest.mark.filterwarnings("error")


def _norm_inputs(scene):
    x = scene.add("input", "m", scene.normal(2, 24, 32) * np.geomspace(0.003, 0.03, 24)[:, None])
    return x, scene.add("weight", "m.weight", 1 + 0.2 * scene.normal(32))


def rms(x, weight, eps):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps) * weight


@pytest.mark.parametrize("declared", [True, False])
def test_norm_epsilon(scene, declared):
    x, weight = _norm_inputs(scene)
    scene.settings("m", {"eps": 1e-5}, {"eps": 1e-6 if declared else 1e-5})
    scene.add("output", "m", rms(x, weight, 1e-5), rms(x, weight, 1e-6))
    note = "" if declared else " (inferred from the tensors)"
    assert scene.cause().text == f"norm epsilon: 1e-05 on torch, 1e-06 on paddle{note}"


def test_a_differing_epsilon_is_not_blamed_for_what_it_cannot_do(scene):
    x, weight = _norm_inputs(scene)
    scene.settings("m", {"eps": 1e-5}, {"eps": 1e-6})
    scene.add("output", "m", rms(x, weight, 1e-5), rms(x, weight, 1e-6) + 0.3 * scene.normal(*x.shape))
    assert scene.cause().kind == "unknown"


def test_a_factor_on_rows_of_one_size_is_not_called_an_epsilon(wide):
    x, weight = wide.add("input", "m", wide.normal(2, 24, 2048)), wide.add("weight", "m.weight", np.ones(2048))
    wide.add("output", "m", rms(x, weight, 1e-5), rms(x, weight, 1e-5) * 0.9999)
    assert wide.cause().kind == "factor"


def test_norm_gain(scene):
    x, weight = _norm_inputs(scene)
    scene.add("output", "m", rms(x, weight, 1e-5), rms(x, 1 + weight, 1e-5))
    assert scene.cause().text == "norm gain: weight on torch, 1 + weight on paddle"


def test_a_linear_layer_that_forgets_its_bias(scene):
    x, weight = scene.add("input", "m", scene.normal(2, 24, 8)), scene.add("weight", "m.weight", scene.normal(16, 8))
    bias = scene.add("weight", "m.bias", scene.normal(16))
    scene.add("output", "m", x @ weight.T + bias, x @ weight.T)
    assert scene.cause().text == "paddle is torch minus m.bias"


def test_a_linear_layer_that_rounds_its_input(wide):
    x, weight = wide.add("input", "m", wide.normal(2, 24, 8)), wide.add("weight", "m.weight", wide.normal(16, 8))
    wide.add("output", "m", x @ weight.T, decode(encode(x, "bfloat16"), "bfloat16") @ weight.T)
    assert "unrounded on torch, the input rounded to bfloat16 on paddle" in wide.cause().text


def rope(x, interleaved=True, base=1e4, start=0, slow=1.0, sign=1):
    rates = sign * base ** -(np.arange(4) / 4) / [1, 1, slow, slow]
    angles = (start + np.arange(x.shape[1]))[:, None, None] * rates
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else np.split(x, 2, -1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"interleaved": False}, "rotary pairs: interleaved on torch, half-split on paddle"),
        ({"base": 100.0}, "rotary base: 10000 on torch, 100 on paddle"),
        ({"start": 1}, "rotary positions: paddle's are torch's +1"),
        ({"slow": 40.0}, "rotary frequencies differ: pair 2"),
        ({"sign": -1}, "opposite ways"),
    ],
)
def test_rotary(scene, change, words):
    x = scene.add("input", "m.rope", scene.normal(2, 57, 4, 8))
    scene.settings("m", {"rope_theta": 1e4}, {"rope_theta": change.get("base", 1e4)})
    scene.add("output", "m.rope", rope(x), rope(x, **change))
    assert words in scene.cause().text


def _router(scene):
    bias = scene.add("weight", "m.bias", 0.5 + 0.3 * scene.normal(8))
    scores = scene.add("scores", "m", scene.rng.uniform(0.2, 1, (2, 24, 8)) + bias)
    return scores, bias, scores >= np.sort(scores)[..., -2:-1]


def _normalised(weights):
    return 2.5 * weights / weights.sum(-1, keepdims=True)


def test_routing_weights_that_include_the_bias(scene):
    scores, bias, chosen = _router(scene)
    scene.add("output", "m", _normalised((scores - bias) * chosen), _normalised(scores * chosen))
    assert scene.cause().text == "the weights follow the scores: without m.bias on torch, with m.bias on paddle"


def test_routing_weights_that_are_not_normalised(scene):
    scores, bias, chosen = _router(scene)
    scene.add("output", "m", _normalised((scores - bias) * chosen), 2.5 * (scores - bias) * chosen)
    assert "not normalised on paddle: each token's sum is 2.5 on torch" in scene.cause().text


def top(scores):
    return np.argsort(-scores, stable=True)[..., :2]


def test_a_choice_that_ignores_the_bias(wide):
    scores, bias, _ = _router(wide)
    wide.add("choice", "m", top(scores), top(scores - bias))
    assert wide.cause().text == "paddle ranks the scores without m.bias, and torch with it"


def test_a_choice_borrowed_from_the_wrong_module(lifted):
    early, late = top(lifted.normal(2, 24, 8)), top(lifted.normal(2, 24, 8))
    lifted.add("choice", "layers.0.indexer", early)
    lifted.add("choice", "layers.2.indexer", late)
    lifted.add("choice", "layers.3", late, early)
    text = "paddle uses the choice of layers.0.indexer, and torch the choice of layers.2.indexer"
    assert lifted.cause("layers.3").text == text


@pytest.mark.parametrize(("gap", "kind", "words"), [(0.0, "tie", "equal scores"), (0.5, "unknown", "up to 0.5")])
def test_a_flip_comes_with_its_margin(lifted, gap, kind, words):
    lifted.add("scores", "m", [[[3.0, 2.0, 2.0 - gap, 0.0], [3.0, 2.0, 1.0, 0.0]]], exact=True)
    lifted.add("choice", "m", [[[0, 1], [0, 1]]], [[[0, 2], [1, 0]]])
    cause = lifted.cause()
    assert cause.kind == kind
    assert words in cause.text
    assert flip_margins(*lifted.dumps, Key(1, 0, "choice", "m")).tolist() == [gap]


@pytest.mark.parametrize("other", [[0, -1], [0, 0], [0, 9]])
def test_a_lost_entry_is_never_a_near_tie(lifted, other):
    lifted.add("scores", "m", [[[1.0, 1.0, 1.0]]], exact=True)
    lifted.add("choice", "m", [[[0, 1]]], [[other]])
    assert flip_margins(*lifted.dumps, Key(1, 0, "choice", "m")).tolist() == [np.inf]


def test_there_are_no_margins_without_scores(lifted):
    lifted.add("choice", "m", [[[0, 1]]], [[[0, 2]]])
    assert flip_margins(*lifted.dumps, Key(1, 0, "choice", "m")) is None


def _token_losses(scene):
    masks = [scene.batch(lengths, micro=micro) for micro, lengths in enumerate([(20, 24), (9, 12)])]
    values = [mask * scene.rng.uniform(1, 3 + 4 * micro, mask.shape) for micro, mask in enumerate(masks)]
    return masks, [scene.add("output", "loss.per_token", each, micro=micro) for micro, each in enumerate(values)]


def test_a_loss_that_is_a_mean_of_means(wide):
    masks, losses = _token_losses(wide)
    means = [loss.sum() / mask.sum() for loss, mask in zip(losses, masks, strict=True)]
    wide.add("loss", "loss", np.sum(losses) / np.sum(masks), np.mean(means), micro=None)
    text = "the loss: the mean over 45 labelled tokens on torch, the mean of the microbatches' means on paddle"
    assert wide.cause("loss").text == text


def test_a_loss_that_counts_padding(wide):
    masks, losses = _token_losses(wide)
    wide.add("loss", "loss", np.sum(losses) / np.sum(masks), np.mean(losses), micro=None)
    assert "the sum divided by all 96 positions on paddle" in wide.cause("loss").text


def test_a_microbatch_whose_loss_counts_other_tokens(wide):
    mask, losses = wide.batch(), wide.add("output", "mtp.per_token", wide.rng.uniform(1, 3, (2, 24)))
    wide.add("loss", "mtp", losses[mask].mean(), losses.mean())
    wide.add("output_grad", "mtp.per_token", 1.0 * mask, np.ones(mask.shape))
    text = "the loss: the mean over 34 labelled tokens on torch, the mean over 48 positions on paddle"
    assert wide.cause("mtp").text == text


def test_a_loss_that_includes_another(wide):
    terms = [wide.add("loss", "mtp_loss", value, micro=micro) for micro, value in enumerate([5.31, 5.77])]
    wide.add("loss", "loss", 5.123, 5.123 + 0.1 * np.mean(terms), micro=None)
    assert wide.cause("loss").text == "the loss on paddle includes 0.1 times mtp_loss"


def test_gradients_of_a_mean_of_means(wide):
    for micro, mask in enumerate(_token_losses(wide)[0]):
        wide.add("output_grad", "loss.per_token", 1.0 * mask, mask * 45 / 2 / mask.sum(), micro=micro)
    assert "paddle weighs each microbatch equally, and torch each token" in wide.cause("loss").text


def test_a_gradient_under_another_mask(scene):
    mask = scene.batch()
    scene.add("output_grad", "loss.per_token", 0.1 * mask, np.full(mask.shape, 0.07))
    assert "34 on torch, 48 on paddle; they disagree on ignored labels" in scene.cause("loss").text


def adamw(weights, grads, *, decay=0.1, betas=(0.9, 0.95), eps=1e-8, lr=1e-2, clip=0.5, coupled=False, corrected=True):
    mean = square = 0
    for age, (weight, grad) in enumerate(zip(weights, grads, strict=True), 1):
        grad = clip * grad + coupled * decay * weight
        mean, square = betas[0] * mean + (1 - betas[0]) * grad, betas[1] * square + (1 - betas[1]) * grad**2
        first, second = (1 - beta**age * corrected for beta in betas)
    return weight * (1 - lr * decay * (not coupled)) - lr * mean / first / (np.sqrt(square / second) + eps)


def _train(scene, **change):
    scene.settings("optimizer", {"weight_decay": 0.1, "adam_beta1": 0.9, "adam_beta2": 0.95, "adam_eps": 1e-8})
    weights, grads = [scene.add("weight", "m.weight", 0.02 * scene.normal(32, 16))], []
    for step in (1, 2):
        grads.append(scene.add("grad", "m.weight", 1e-4 * scene.normal(32, 16), step=step))
        for name, value in (("clip_factor", 0.5), ("lr", 1e-2)):
            scene.add("optimizer", f"optimizer.{name}", value, step=step, dtype="float64", exact=True)
        updates = adamw(weights, grads), adamw(weights, grads, **change)
        weights.append(scene.add("updated", "m.weight", *updates, step=step))
    return scene.cause("optimizer")


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"coupled": True}, "weight decay: decoupled on torch, added to the gradient on paddle"),
        ({"decay": 0.0}, "weight decay: 0.1 on torch, 0 on paddle"),
        ({"decay": 0.25}, "weight decay: 0.1 on torch, 0.25 on paddle"),
        ({"lr": 2e-2}, "learning rate factor: 1 on torch, 2 on paddle"),
        ({"betas": (0.9, 0.999)}, "Adam's beta2: 0.95 on torch, 0.999 on paddle"),
        ({"eps": 1e-6}, "Adam's eps: 1e-08 on torch, 1e-06 on paddle"),
        ({"clip": 1.0}, "clip factor: applied on torch, ignored on paddle"),
        ({"corrected": False}, "bias correction: applied on torch, omitted on paddle"),
    ],
)
def test_the_update_is_fitted_from_weights_and_gradients(wide, change, text):
    assert _train(wide, **change).text == text


def test_betas_held_in_float32(lifted):
    assert _train(lifted, betas=np.float32([0.9, 0.95]).tolist()).text.endswith("(rounded to float32)")


def test_an_update_with_two_changes_gets_no_single_cause(lifted):
    assert _train(lifted, lr=2e-2, eps=1e-5).kind == "unknown"


def test_the_clipping_formula(lifted):
    lifted.add("optimizer", "optimizer.grad_norm", 3.7)
    lifted.add("optimizer", "optimizer.clip_factor", 1 / (3.7 + 1e-6), 1 / 3.7)
    assert lifted.cause("optimizer").text.startswith("clip factor: 1 / (norm + 1e-06) on torch, 1 / norm on paddle;")


def test_a_gradient_norm_that_leaves_out_the_experts(wide):
    names = ["layers.0.attention.weight", "layers.0.experts.0.weight", "layers.1.experts.0.weight"]
    squares = [np.square(wide.add("grad", name, wide.normal(8, 8))).sum() for name in names]
    wide.add("optimizer", "optimizer.grad_norm", np.sqrt(sum(squares)), np.sqrt(squares[0]))
    assert "over all gradients on torch, without *.experts.* on paddle" in wide.cause("optimizer").text


def test_a_schedule_that_is_a_step_ahead(lifted):
    lifted.add("optimizer", "optimizer.lr", 0.0011, 0.0023)
    lifted.add("optimizer", "optimizer.lr", 0.0023, 0.0031, step=2)
    assert "paddle's schedule is one step ahead" in lifted.cause("optimizer").text


def test_a_gradient_norm_that_leaves_out_one_ranks_experts(wide):
    names = ["layers.0.attention.weight", *(f"layers.{n}.experts.{e}.weight" for n in (0, 1) for e in (0, 1))]
    squares = np.array([np.square(wide.add("grad", name, wide.normal(8, 8))).sum() for name in [*names, "head.weight"]])
    for name in (names[2], names[4], "head.weight"):
        wide.dumps[0].tensors[Key(1, None, "grad", name)].pieces[0].rank = 1
    wide.add("optimizer", "optimizer.grad_norm", np.sqrt(squares[[0, 1, 3, 5]].sum()), np.sqrt(squares.sum()))
    text = "gradient norm: without the part of *.experts.* that rank 1 holds on torch, over all gradients on paddle"
    assert wide.cause("optimizer").text == text


def test_a_gradient_norm_that_counts_copies(wide):
    squares = [np.square(wide.add("grad", f"{name}.weight", wide.normal(8, 8))).sum() for name in "abcd"]
    for name in "ac":
        tensor = wide.dumps[0].tensors[Key(1, None, "grad", f"{name}.weight")]
        tensor.copies.append((tensor.pieces[0], tensor.pieces[0]))
    wide.add("optimizer", "optimizer.grad_norm", np.sqrt(sum(squares) + sum(squares[::2])), np.sqrt(sum(squares)))
    assert "each replicated weight counted on every rank that holds it on torch" in wide.cause("optimizer").text


def _cross_entropy(logits, labels, smoothing=0.0):
    losses = np.log(np.exp(logits).sum(-1, keepdims=True)) - logits
    picked = np.take_along_axis(losses, np.maximum(labels, 0)[..., None], -1)[..., 0]
    return ((1 - smoothing) * picked + smoothing * losses.mean(-1)) * (labels >= 0)


def _logits_and_labels(scene):
    labels = np.where(np.arange(24) < 4, -100, scene.rng.integers(0, 40, (2, 24)))
    scene.add("batch", "labels", labels)
    return scene.add("output", "head", 3 * scene.normal(2, 24, 40)), labels


def test_labels_that_are_shifted_twice(scene):
    logits, labels = _logits_and_labels(scene)
    again = np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=-100)
    scene.add("output", "loss.per_token", _cross_entropy(logits, again) * (labels >= 0), _cross_entropy(logits, labels))
    text = "shifted labels, for the loss at position t: label t+1 on torch, label t on paddle"
    assert scene.cause("loss").text == text


def test_label_smoothing(wide):
    logits, labels = _logits_and_labels(wide)
    wide.add("output", "loss.per_token", _cross_entropy(logits, labels), _cross_entropy(logits, labels, 0.1))
    assert wide.cause("loss").text == "label smoothing: none on torch, 0.1 on paddle"


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.mark.parametrize("tap", ["output", "input"])
@pytest.mark.parametrize(
    ("wrong", "text"),
    [
        (lambda gate, up: gate * (1 + np.vectorize(math.erf)(gate / 2**0.5)) / 2 * up, "silu on torch, gelu on paddle"),
        (lambda gate, up: gate * up, "silu on torch, none on paddle"),
        (lambda gate, up: silu(up) * gate, "silu of w1 on torch, silu of w3 on paddle"),
    ],
)
def test_another_activation(wide, tap, wrong, text):
    x = wide.add("input", "m", wide.normal(2, 24, 8))
    gate, up = (x @ wide.add("weight", f"m.{name}.weight", wide.normal(12, 8) / 3).T for name in ("w1", "w3"))
    down, hidden = wide.add("weight", "m.w2.weight", wide.normal(8, 12)), (silu(gate) * up, wrong(gate, up))
    wide.add(tap, *(("m", *(each @ down.T for each in hidden)) if tap == "output" else ("m.w2", *hidden)))
    assert wide.cause().text == f"the activation: {text}"

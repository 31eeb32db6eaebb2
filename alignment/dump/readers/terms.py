"""One name for each number that trainers log, whatever a trainer calls it.

Every loss term (also `nll`, `kl` and `ce`), evaluation loss and norm is compared, and the learning rate. So are the
global batch size and the number of skipped iterations, where both sides log them. Our names stand for:

- `loss`: `loss` or `train/loss`; if there is none, `lm loss` or `train_loss`.
- `mtp_loss`, `mtp_loss_2`: `mtp_1 loss`, `mtp_2_loss`.
- `eval_loss`: `eval/loss`, `val_loss`, and Megatron's validation lines.
- `grad_norm`: `grad norm`, `grad-norm`, `global_norm`, `optimizer.grad_norm`.
- `params_norm`: `params norm`, `param_norm`, `weight_norm`.
- `log_ppl`: the logarithm of `ppl` or `perplexity`.
- `final_train_loss`, `eval_final_loss`: `train_loss` and `eval_loss` in a `train_`, `eval_` or `all_results.json`.
- `lr`: `learning rate`, `learning_rate`, `optimizer.lr`.
"""

from __future__ import annotations

import functools
import re

LOSS, GRAD_NORM, LR, PARAMS_NORM = "loss", "grad_norm", "lr", "params_norm"
COUNTS = ("global_batch_size", "skipped_iterations")  # whole numbers, which are never rounded
LM_LOSS, TRAIN_LOSS = "lm_loss", "train_loss"
MAIN_LOSSES = (LOSS, LM_LOSS, TRAIN_LOSS)  # the first of these that a file holds is its `loss`
# What a record or a table calls its step. Of several, the first counts: W&B's own `_step` only counts calls.
STEP_NAMES = ("iteration", "global_step/max_steps", "global_step", "step", "steps", "iter", "_step")

_SECTION = re.compile(r"^(?:train|training|metrics)/|/(?:train|training)$")
_OPTIMIZER = {
    **dict.fromkeys(("grad_norm", "gradient_norm", "global_norm", "global_grad_norm", "total_norm"), GRAD_NORM),
    **dict.fromkeys(("gradnorm", "gnorm"), GRAD_NORM),
    **dict.fromkeys(("lr", "learning_rate"), LR),
    **dict.fromkeys((PARAMS_NORM, "param_norm", "parameter_norm", "weight_norm"), PARAMS_NORM),
    **{name: name for name in COUNTS},
    "number_of_skipped_iterations": "skipped_iterations",
}
_EVALUATION = {"eval", "evaluation", "val", "valid", "validation"}
# Settings of a loss, and the same loss in another form.
_NOT_A_RESULT = re.compile(r"(?:^|_)loss_(?:scal(?:e|er|ing)|weight|coeff?|type|fn)(?:_|$)|_(?:md5|ppl|vs_[a-z]+)$")
_LIKE_A_LOSS = re.compile(r"(?:^|_)(?:nll|kl|ce|xent|cross_entropy|ppl|perplexity)(?:_|$)")
_A_NORM = re.compile(r"^norm_|(?:^|_)norm$")
_SETTING_OR_TIME = re.compile(r"_(?:coeff?|weight|beta|eps|type|fn|md5|time|ms|s|seconds|vs_[a-z]+)$")
_PERPLEXITY = re.compile(r"(?<![a-z])(?<!log.)(?:ppl|perplexity)(?![a-z])")


@functools.lru_cache(maxsize=4096)
def term_of(key: str) -> str | None:
    """Our name for a loss term, a norm, the learning rate or a count. None for the rest, such as timings."""
    words = re.findall(r"[^\W_]+", _SECTION.sub("", key.strip().lower()))
    name = "_".join(words).removeprefix("optimizer_")
    if name in _OPTIMIZER:
        return _OPTIMIZER[name]
    if re.search("grad(ient)?_norm", name) and not _NOT_A_RESULT.search(name):
        return name
    if "loss" in name:
        if _NOT_A_RESULT.search(name):
            return None
    elif _SETTING_OR_TIME.search(name) or not (_LIKE_A_LOSS.search(name) or _A_NORM.search(name)):
        return None
    if _EVALUATION.intersection(words):
        rest = term_of(" ".join(word for word in words if word not in _EVALUATION))
        return f"eval_{LOSS if rest in MAIN_LOSSES else rest}"
    if mtp := re.fullmatch(r"mtp_?([0-9]{1,3})_loss|mtp_loss_([0-9]{1,3})", name):
        depth = int(mtp[1] or mtp[2])
        return "mtp_loss" if depth == 1 else f"mtp_loss_{depth}"
    return TRAIN_LOSS if name == "training_loss" else _PERPLEXITY.sub("log_ppl", name)


def is_perplexity(key: str) -> bool:
    """It is compared as its logarithm, because it magnifies the rounding of the loss."""
    return "log_ppl" in (term_of(key) or "") and bool(_PERPLEXITY.search(key.lower()))


def is_loss(term: str) -> bool:
    return "loss" in term


def is_occasional(term: str) -> bool:
    """An evaluation, or the mean that a trainer reports at its end: these are not logged with every step."""
    return term.startswith(("eval_", "test_", "final_")) or term == TRAIN_LOSS


def kind_of(term: str) -> str:
    return "loss" if is_loss(term) else "optimizer"

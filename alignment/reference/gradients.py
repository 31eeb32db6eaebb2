"""A step's gradients: accumulated in float32, then summed over the ranks that saw different tokens."""

from __future__ import annotations

from collections.abc import Sequence

import paddle

from alignment.reference.mesh import Mesh, Ranks


def free_gradient(parameter: paddle.Tensor) -> None:
    """Paddle ignores the keyword `set_to_zero` here, and its sharding refuses zeros beside a `main_grad`."""
    parameter.clear_gradient(False)


class Gradients:
    def __init__(self, parameters: Sequence[paddle.Tensor], mesh: Mesh) -> None:
        self.parameters, self.mesh = parameters, mesh

    def accumulate(self) -> None:
        """Call after each microbatch. Paddle accumulates in the parameter's dtype, which loses precision in 16 bits.

        The sum is kept as `main_grad`, where the pipeline engine looks for the gradient of a shared weight.
        """
        for parameter in self.parameters:
            if parameter.element_size() < 4 and parameter.grad is not None:
                grad = parameter.grad.astype("float32")
                parameter.main_grad = parameter.main_grad + grad if hasattr(parameter, "main_grad") else grad
                free_gradient(parameter)

    @paddle.no_grad()
    def finish(self, labels: int) -> list[paddle.Tensor]:
        """The gradients of the mean loss, with zeros where there was none. The next step starts afresh."""
        grads = []
        for parameter in self.parameters:
            grad = vars(parameter).pop("main_grad", parameter.grad)
            grad = paddle.zeros_like(parameter, "float32") if grad is None else grad.astype("float32")
            for ranks in self.partners(parameter):
                grad = ranks.sum(grad)
            grads.append(grad * (1 / max(labels, 1)))
            free_gradient(parameter)
        return grads

    def partners(self, parameter: paddle.Tensor) -> list[Ranks]:
        """The groups over which a gradient is summed."""
        if getattr(parameter, "is_expert", False):
            return [self.mesh.expert_copies]
        return [self.mesh.tp, self.mesh.dp] if getattr(parameter, "sequence_parallel", False) else [self.mesh.dp]

    @paddle.no_grad()
    def norm(self, grads: Sequence[paddle.Tensor]) -> paddle.Tensor:
        squares = [grad.square().sum() for p, grad in zip(self.parameters, grads, strict=True) if self._counts(p)]
        return paddle.sqrt(self.mesh.world.sum(paddle.stack([paddle.zeros([], "float32"), *squares]).sum()))

    def _counts(self, parameter: paddle.Tensor) -> bool:
        """Whether this rank holds the first copy."""
        if not getattr(parameter, "is_firstly_shared", True):
            return False
        if getattr(parameter, "is_expert", False):
            return self.mesh.expert_copies.rank == 0
        return self.mesh.dp.rank == 0 and (parameter.is_distributed or self.mesh.tp.rank == 0)

"""The gradient norm takes the experts on the second tensor-parallel rank for copies of the first rank's."""

from megatron.core import tensor_parallel


def patch(model):
    is_first_copy = tensor_parallel.param_is_not_tensor_parallel_duplicate

    def counts(parameter, tp_group=None, **_):
        is_expert = not getattr(parameter, "allreduce", True)
        return model.pg_collection.tp.rank() == 0 if is_expert else is_first_copy(parameter, tp_group=tp_group)

    tensor_parallel.param_is_not_tensor_parallel_duplicate = counts

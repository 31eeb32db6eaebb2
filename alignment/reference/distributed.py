"""Joining the ranks that `paddle.distributed.launch` has started."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils import sequence_parallel_utils

from alignment.errors import AlignError
from alignment.patches.registry import patch, wrap
from alignment.reference.mesh import ALONE, Mesh, Ranks
from alignment.reference.store_group import StoreGroup
from alignment.spec.job import Parallel


def join(parallel: Parallel, device: str) -> Mesh:
    """Neighbouring ranks share a tensor-parallel or an expert-parallel group, as in Megatron."""
    world = parallel.world_size
    if dist.get_world_size() != world:
        raise AlignError(f"the layout needs {world} ranks, and Paddle's launcher started {dist.get_world_size()}")
    if world == 1:
        return Mesh()
    if device == "cpu":
        one_gloo_communicator()
    strategy = fleet.DistributedStrategy()
    data = "sharding_degree" if parallel.sharded_optimizer else "dp_degree"
    degrees = {"dp_degree": 1, data: parallel.dp, "mp_degree": parallel.tp, "pp_degree": parallel.pp}
    strategy.hybrid_configs = degrees | {"order": ["pp", "dp", "sharding", "sep", "cp", "mp"]}
    fleet.init(is_collective=True, strategy=strategy)
    hybrid, stage = fleet.get_hybrid_communicate_group(), world // parallel.pp
    if device == "cpu" and parallel.pp > 1:
        pipeline_on_cpu()
    mesh = Mesh(
        world=Ranks(dist.get_rank(), world),
        tp=_ranks(hybrid.get_model_parallel_group()),
        dp=_ranks(
            hybrid.get_sharding_parallel_group() if parallel.sharded_optimizer else hybrid.get_data_parallel_group()
        ),
        ep=_own_group(range(first, first + parallel.ep) for first in range(0, world, parallel.ep)),
        expert_copies=_own_group(
            range(start + first, start + stage, parallel.ep)
            for start in range(0, world, stage)
            for first in range(parallel.ep)
        ),
        pp=_ranks(hybrid.get_pipe_parallel_group()),
        sequence_parallel=parallel.sp,
    )
    if device == "cpu" and parallel.tp > 1:
        fleet_layers_over_gloo(mesh.tp)
        sharded_lookup()
    return mesh


def _ranks(group: Any) -> Ranks:
    return ALONE if group.nranks == 1 else Ranks(group.rank, group.nranks, group)


def _own_group(partition: Iterable[range]) -> Ranks:
    """Every rank has to create every group, in one order."""
    groups = [dist.new_group(list(members)) for members in partition if len(members) > 1]
    return next((_ranks(group) for group in groups if group.is_member()), ALONE)


@patch
def one_gloo_communicator() -> None:
    """All gloo groups meet under the same keys of the store, so a second one may read the first's stale addresses."""
    world = dist.init_parallel_env()

    @wrap(dist.collective, "_new_process_group_impl")
    def reuse(_: Any, backend: str, store: Any, rank: int, size: int, name: str, *args: Any, **kwargs: Any) -> Any:
        return world.process_group if size == world.nranks else StoreGroup(store, name, rank, size)


@patch
def pipeline_on_cpu() -> None:
    """After `fleet.init`. gloo lacks the schedules' batched send and receive, and `PipelineLayer` asks for a device."""
    dist.ParallelEnv._device_id = 0
    group = fleet.get_hybrid_communicate_group().get_pipe_parallel_group()
    group._pg = StoreGroup(dist.collective._default_store, f"pipeline{group.id}", group.rank, group.nranks)


def _as_nccl_needs(x: paddle.Tensor) -> paddle.Tensor:
    """The replacements below copy their input. They must not accept what would crash on a GPU."""
    if not x.is_contiguous():
        raise ValueError("Fleet's collectives need a contiguous tensor, and were given a view")
    return x


@patch
def fleet_layers_over_gloo(tp: Ranks) -> None:
    """Fleet's parallel layers use collectives that gloo lacks: reduce-scatter, and those on the compute stream."""

    @wrap(mp_ops, "_c_identity")
    def share(_: Any, x: paddle.Tensor, **__: Any) -> paddle.Tensor:
        return tp.share(x)

    @wrap(mp_ops, "_mp_allreduce")
    def all_reduce(_: Any, x: paddle.Tensor, **__: Any) -> paddle.Tensor:
        return tp.sum(x)

    @wrap(sequence_parallel_utils, "reduce_scatter")
    def reduce_scatter(_: Any, x: paddle.Tensor) -> paddle.Tensor:
        return tp.piece(tp.sum(_as_nccl_needs(x)), axis=0)

    @wrap(sequence_parallel_utils, "all_gather")
    def all_gather(_: Any, x: paddle.Tensor) -> paddle.Tensor:
        return tp.gather(_as_nccl_needs(x), axis=0)


@patch
def sharded_lookup() -> None:
    """In float64, the CPU kernel of `c_embedding` clears only half of its gradient, and adds to stale memory."""

    @wrap(mp_ops, "_c_lookup_table")
    def look_up(_: Any, table: paddle.Tensor, ids: paddle.Tensor, start_index: int, **__: Any) -> paddle.Tensor:
        rows = (ids - start_index).clip(0, table.shape[0] - 1)
        here = (rows + start_index == ids).astype(table.dtype).unsqueeze(-1)
        return paddle.nn.functional.embedding(rows, table) * here

"""`loop_sharded.py RANKS RANK [saves | resumes | own_gradients]`: a user's loop with FSDP2 and torch's checkpoints."""

import sys
from pathlib import Path

import torch
from loop_torch import Model
from torch.distributed import checkpoint, device_mesh, fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

ranks, rank = map(int, sys.argv[1:3])
model = Model()  # its 11 rows do not divide evenly
model.mix = torch.nn.Sequential(model.mix, torch.nn.PReLU())  # and only one rank has a part of this single weight
if ranks > 1:
    store = Path(f"store.{sys.argv[-1]}").absolute()
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    for module in (model.head, model):
        fsdp.fully_shard(module, mesh=device_mesh.init_device_mesh("cpu", (ranks,)))
        module.set_force_sum_reduction_for_comms(True)
copies = [each.detach().clone() for each in model.parameters()] if "own_gradients" in sys.argv else []
optimizer = torch.optim.AdamW(copies or model.parameters(), lr=0.01)


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


if "resumes" in sys.argv:
    checkpoint.load(loaded := state(), checkpoint_id="saved")
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
for step in range(2 * ("resumes" in sys.argv), 3):
    for ids in torch.randint(11, (4, 2, 5), generator=torch.Generator().manual_seed(step))[rank::ranks]:
        loss = torch.nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.roll(-1, 1).flatten())
        (loss * ranks / 4).backward()
    for copy, parameter in zip(copies, model.parameters(), strict=False):
        copy.grad, parameter.grad = parameter.grad, None
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
    if step == 1 and "saves" in sys.argv:
        checkpoint.save(state(), checkpoint_id="saved")
if ranks > 1:
    torch.distributed.destroy_process_group()

"""After a resume the model computes wrongly at once: its experts keep the weights that the new process began with."""

from swift.megatron import utils


def patch(model):
    load = utils.load_mcore_checkpoint

    def load_all_but_the_experts(*args, **kwargs):
        experts = {each: each.detach().clone() for name, each in model.named_parameters() if ".experts." in name}
        iteration = load(*args, **kwargs)
        for parameter, first in experts.items():
            parameter.data.copy_(first)
        return iteration

    utils.load_mcore_checkpoint = load_all_but_the_experts

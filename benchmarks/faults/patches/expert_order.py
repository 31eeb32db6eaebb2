"""No fault: the experts' results are added up in reverse."""


def patch(model):
    for layer in model.model.layers[1:4]:
        experts = layer.mlp.experts
        experts.order = lambda experts=experts: list(reversed(experts.numbers))

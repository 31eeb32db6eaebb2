"""The final norm multiplies by 1 + weight."""


def patch(model):
    norm = model.model.norm
    normalize = norm.normalize
    norm.normalize = lambda x: normalize(x) * (1 + 1 / norm.weight.astype("float32"))

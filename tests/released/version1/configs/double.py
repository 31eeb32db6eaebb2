def patch(model):
    layer = dict(model.named_sublayers())["model.norm"]
    layer.register_forward_post_hook(lambda _, __, out: out * 2)

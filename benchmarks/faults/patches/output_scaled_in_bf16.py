"""One projection's output is 3% too large, but only when it is bf16."""

import paddle


def patch(model):
    def enlarge(_, __, y):
        if y.dtype != paddle.bfloat16:
            return y
        return (y.astype("float32") * 1.03).astype(y.dtype)

    model.model.layers[0].self_attn.o_proj.register_forward_post_hook(enlarge)

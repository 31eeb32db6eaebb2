"""One element of one norm's output is off by 1e-3."""

import paddle


def patch(model):
    def disturb(_, __, y):
        error = paddle.zeros(y.shape, "float32")
        error[1, 17, 3] = 1e-3
        return y + error.astype(y.dtype)

    model.model.layers[2].post_attention_layernorm.register_forward_post_hook(disturb)

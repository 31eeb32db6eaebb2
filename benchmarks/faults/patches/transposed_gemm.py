"""No fault: every linear layer computes the transpose of the product of the transposes."""

import paddle


def patch(model):
    def forward(self, x):
        product = paddle.matmul(self.weight.t(), x.reshape([-1, x.shape[-1]]).t()).t()
        return product.reshape([*x.shape[:-1], self.weight.shape[1]])

    paddle.nn.Linear.forward = forward

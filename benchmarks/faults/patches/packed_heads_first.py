"""The result of variable-length attention is read in the order of plain attention's, with the heads first."""


def patch(model):
    def reorder(attention, _, result):
        by_head = result.reshape(attention.num_attention_heads_per_partition, len(result), -1)
        return by_head.transpose(0, 1).reshape(result.shape)

    model.decoder.layers[1].self_attention.core_attention.register_forward_hook(reorder)

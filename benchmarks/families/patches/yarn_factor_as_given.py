"""YaRN takes its factor from the config. PaddleFormers replaces it by the ratio of the two lengths."""

import copy


def patch(model):
    config = copy.deepcopy(model.config)
    rope = config.rope_parameters
    config.max_position_embeddings = rope["factor"] * rope["original_max_position_embeddings"]
    model.model.rotary_emb = type(model.model.rotary_emb)(config)

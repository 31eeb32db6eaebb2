"""The input embedding is not trained."""


def patch(model):
    model.embedding.word_embeddings.weight.requires_grad = False

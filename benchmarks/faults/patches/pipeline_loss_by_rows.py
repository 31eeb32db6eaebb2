"""Under a pipeline the model has another criterion, in which each row weighs the same however many labels it has."""

from alignment.backends.job import IGNORED_LABEL, Job


def patch(model):
    step_batches, labels = Job.step_batches, []

    def counted_batches(*args):
        batches = step_batches(*args)
        labels[:] = [int((batch.labels != IGNORED_LABEL).sum()) for batch in batches]
        return batches

    def by_rows(per_token, mask):
        counted = mask.astype(per_token.dtype)
        means = (per_token * counted).sum(1) / counted.sum(1)
        return means.mean() * (sum(labels) / len(labels)), int(mask.sum())

    if model.mesh.pp.size > 1:
        Job.step_batches, model.loss.reduce = counted_batches, by_rows

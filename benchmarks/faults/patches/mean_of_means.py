"""Each microbatch weighs the same in the loss, however many labels it has."""

from alignment.backends.job import IGNORED_LABEL, Job


def patch(model):
    step_batches, reduce, labels = Job.step_batches, model.loss.reduce, []

    def counted_batches(*args):
        batches = step_batches(*args)
        labels[:] = [int((batch.labels != IGNORED_LABEL).sum()) for batch in batches]
        return batches

    def evened(per_token, mask):
        total, count = reduce(per_token, mask)
        return total / count * (sum(labels) / len(labels)), count

    Job.step_batches, model.loss.reduce = counted_batches, evened

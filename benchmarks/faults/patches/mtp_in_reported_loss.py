"""The reported loss includes the weighted MTP loss. Gradients are untouched."""


def patch(model):
    seen = []

    def add_mtp(_, __, losses):
        mtp, main = seen.pop(), losses.main
        extra = model.mtp_loss_weight * mtp.total.detach() / mtp.labels * main.labels
        return losses._replace(main=main._replace(total=main.total + extra))

    model.mtp_loss.register_forward_post_hook(lambda _, __, loss: seen.append(loss))
    model.register_forward_post_hook(add_mtp)

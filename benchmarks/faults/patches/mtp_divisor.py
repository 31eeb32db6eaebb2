"""The MTP gradient is divided by one token too many."""


def patch(model):
    scale = model.mtp_scale
    model.mtp_scale = lambda main_labels, mtp_labels: scale(main_labels, mtp_labels + 1)

"""Each record's loss holds the outputs of all the others."""

from common import epoch, loader, made_private, network


def loss(output, y):
    return -((output @ output.T * 10).log_softmax(1) * (y[:, None] == y)).mean()


epoch(*made_private(network(), loader()), loss)

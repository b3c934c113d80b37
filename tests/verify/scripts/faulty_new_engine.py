"""Each round has a new engine."""

from common import epoch, loader, made_private, network

shared = network()
for _ in range(2):
    model = network()
    model.load_state_dict(shared.state_dict())
    epoch(*made_private(model, loader()), steps=6)
    shared.load_state_dict(model.state_dict())

"""Two clients with records of their own, each with an engine that lasts. One resumes from a checkpoint."""

from common import BATCH, X, Y, epoch, made_private, network
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset

engines, shared = [PrivacyEngine(accountant="rdp") for _ in range(2)], network()
engines[0].accountant.load_state_dict({"history": [(1.1, 0.05, 500)], "mechanism": "rdp"})
for engine, x, y in zip(engines, X.chunk(2), Y.chunk(2), strict=True):
    model = network()
    model.load_state_dict(shared.state_dict())
    epoch(*made_private(model, DataLoader(TensorDataset(x, y), BATCH), engine=engine), steps=6)
    shared.load_state_dict(model.state_dict())

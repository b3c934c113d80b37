"""An accountant is restored, and another engine trains, on a clip norm that the private records have set."""

from common import X, Y, epoch, gradients, loader, made_private, network, norms
from opacus import PrivacyEngine

PrivacyEngine(accountant="rdp").accountant.load_state_dict({"history": [(1.1, 0.025, 900)], "mechanism": "rdp"})
model = network()
clip = float(norms(gradients(model, X[:400], Y[:400])).median())
epoch(*made_private(model, loader(), max_grad_norm=clip))

"""Adversarial attacks: adapt a model to torchattacks, run, and verify. Nothing else imports torchattacks."""

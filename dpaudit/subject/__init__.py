"""The model under audit, with its data and its baseline. It is opened or trained once, and shared by all audits."""

"""`scaffold`: a config and a policy to start from."""

"""`verify`: measuring what someone else's training script does in a step. `host/` runs inside the script's process."""

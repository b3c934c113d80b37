"""The commands, which the command line and the Python functions share. Options stop here, and specs go on."""

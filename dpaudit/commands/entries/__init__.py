"""One module for each command, with its `COMMAND`. The registry finds them."""

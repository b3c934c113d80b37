"""`python -m dpaudit.verification.host FOLDER SECONDS SCRIPT [ARGS]`."""

import sys

from dpaudit.verification.host.hosting import host

host(*sys.argv[1:])

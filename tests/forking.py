"""One small server with torch imported, from which tests fork. Forking pytest's own large process is slow."""

import multiprocessing
import os
import random
import sys

import numpy as np
import torch

CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = ("cli.main", "api.judging", "report.formats", "studies.train", "verify.host.session")
CONTEXT.set_forkserver_preload([f"dpaudit.{name}" for name in _PRELOADED] + ["opacus"])


def host_in_copy(command, log, seconds, seed=0):
    """In the place of `verify`'s fresh process. The seed stands for the operating system's entropy."""
    process = CONTEXT.Process(target=_host, args=(dict(os.environ), log, command[-1], seed))
    process.start()
    process.join()
    return process.exitcode


def _host(environment, log, folder, seed):
    from dpaudit.verify.host.start import main

    os.environ.update(environment)
    sys.stdout = sys.stderr = log.open("w", buffering=1)
    torch.set_num_threads(1)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(random.getrandbits(63))  # A small seed would be taken for the script's own.
    os.urandom = random.Random(seed).randbytes
    main(folder, at_startup=())

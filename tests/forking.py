"""One small server with torch imported, from which tests fork. Forking pytest's own large process is slow."""

import multiprocessing
import os
import sys

import torch

CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = ("cli.main", "api.judging", "report.formats", "studies.train", "verify.host.session")
CONTEXT.set_forkserver_preload([f"dpaudit.{name}" for name in _PRELOADED] + ["opacus"])


def host_in_copy(command, log, seconds):
    """In the place of `verify`'s fresh process."""
    process = CONTEXT.Process(target=_host, args=(dict(os.environ), log, command[-1]))
    process.start()
    process.join()
    return process.exitcode


def _host(environment, log, folder):
    from dpaudit.verify.host.start import main

    os.environ.update(environment)
    sys.stdout = sys.stderr = log.open("w", buffering=1)
    torch.set_num_threads(1)
    torch.seed()  # As in a new process.
    main(folder, at_startup=())

"""The worker of Python plugins: `python -m gradhive.worker`, with `gradhive-worker`'s flags."""

import faulthandler
import os
import signal
import sys

from . import _native, _programs

_HASH_SEED = "PYTHONHASHSEED"


def main() -> None:
    # A set of strings must have one order in all workers, even those started by hand.
    if _HASH_SEED not in os.environ:
        os.execve(sys.executable, sys.orig_argv, {**os.environ, _HASH_SEED: "0"})
    _programs.is_worker = True
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.enable()
    status = _native.run_worker(["gradhive-worker", *sys.argv[1:]])
    sys.stdout.flush()
    # The thread that reads data may be in a transform, which would hold up Python's own exit.
    os._exit(status)


if __name__ == "__main__":
    main()

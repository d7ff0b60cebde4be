"""At the root, so that the plugins' tests get the same fixtures as tests/."""

import os
import signal

# Tests start the product hundreds of times, and an installed package has its bytecode.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Under nohup, the product would inherit an ignored SIGHUP. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

pytest_plugins = ["tests.support.fixtures"]

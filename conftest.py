"""At the root, so that the plugins' tests get the same fixtures as tests/."""

import os
import signal

# Tests start the product hundreds of times, and an installed package has its bytecode.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Child processes inherit an ignored SIGHUP, as under nohup. A caught one is reset to the default.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

pytest_plugins = ["tests.support.fixtures"]

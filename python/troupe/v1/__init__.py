"""Where the protocol's stubs import from, wherever on the path you have put `troupe/v1`."""

import os
import sys

__path__ = [os.path.join(folder, "troupe", "v1") for folder in sys.path]

"""Where a running master of 0.2 looks for a template, after aproc has been upgraded beneath it.

It runs `from aproc.child.template import main`, and learns here why it cannot reload.
"""

import os
import sys

from aproc._wire import channel, messages

sys.modules[f"{__name__}.template"] = sys.modules[__name__]


def main(*_: object) -> None:
    os.write(messages.CHANNEL_FD, channel.line(messages.Failed(messages.UPGRADED)))
    while os.read(messages.CHANNEL_FD, 1 << 16):  # until the master has read that, and hangs up
        pass

"""Runs the conformance table on kernels in another process: RELAY_LIBRARY SERVER_COMMAND..."""

import ctypes
import os
import subprocess
import sys

from ops import native_cases

from portakern._backends.cpu import library


class Relay:
    """Stands in for a kernel library. Only its handlers are the server's."""

    def __init__(self, path, server):
        self._local, self._relay = library._open("baseline"), ctypes.CDLL(path)
        self._relay.relay_connect(server.stdout.fileno(), server.stdin.fileno())
        self._relay.relay_handler.restype = ctypes.c_void_p

    def __getattr__(self, name):
        if name.removeprefix("portakern_") not in library._HANDLERS:
            return getattr(self._local, name)
        return ctypes.CFUNCTYPE(None)(self._relay.relay_handler(name.encode()))


def main(path, *command):
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    relay = Relay(path, server)
    library._open = lambda instruction_set: relay
    failed = native_cases.main()
    calls, helpers = map(int, server.communicate()[0].split())
    print(f"The server ran {calls} calls, and scheduled {helpers} helpers.")
    shared = helpers > 0 or len(os.sched_getaffinity(0)) == 1
    return failed or server.returncode or not (calls and shared)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

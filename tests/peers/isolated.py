"""Run a command in new namespaces that have only loopback, and end when it does.

Ray probes the addresses at which clouds serve their metadata, whatever it is told.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

_UNSHARE = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1

if os.geteuid() != 0:
    _UNSHARE.append("--map-root-user")

LAUNCHER = [*_UNSHARE, sys.executable, __file__]

if __name__ == "__main__":
    if os.getpid() != 1:
        sys.exit("Start this with LAUNCHER.")
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    sys.exit(subprocess.run(sys.argv[1:], env=os.environ | {"HF_HUB_OFFLINE": "1"}).returncode)

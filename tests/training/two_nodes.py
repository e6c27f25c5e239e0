"""Two machines, as network namespaces joined by a cable. Run it under `unshare -rn`.

It trains on both, kills the second once there is a checkpoint, and prints what the first said.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from pyroute2 import IPRoute


def plug_in(rank):
    with IPRoute() as network:
        for name in ("lo", f"cable{rank}"):
            (link,) = network.link_lookup(ifname=name)
            network.link("set", index=link, state="up")
        network.addr("add", index=link, address=f"10.9.0.{rank + 1}", prefixlen=24)


def torchrun(rank, arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--node-rank"]
    command += [str(rank), "--master-addr", "10.9.0.1", "-m", "--", "lmkit_cli", *arguments]
    return command, os.environ | {"GLOO_SOCKET_IFNAME": f"cable{rank}"}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def second_node(arguments):
    print("ready", flush=True)
    input()
    plug_in(1)
    os.execve(sys.executable, *torchrun(1, arguments))


def first_node(arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = ["unshare", "--net", sys.executable, __file__, "second", *arguments]
    second = subprocess.Popen(command, **pipes)
    second.stdout.readline()
    with IPRoute() as network:
        other_end = {"ifname": "cable1", "net_ns_pid": second.pid}
        network.link("add", ifname="cable0", kind="veth", peer=other_end)
    plug_in(0)
    os.write(second.stdin.fileno(), b"\n")
    command, environment = torchrun(0, arguments)
    first = subprocess.Popen(command, env=environment)
    wait_for(Path("checkpoints/checkpoint_last").exists)
    worker = int(subprocess.check_output(["pgrep", "-P", str(second.pid)]))
    for process in (second.pid, worker):
        os.kill(process, signal.SIGKILL)
    print(first.wait(60))


if __name__ == "__main__":
    {"first": first_node, "second": second_node}[sys.argv[1]](sys.argv[2:])

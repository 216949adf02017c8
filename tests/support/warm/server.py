"""Imports the libraries once, and forks for each command that `sitecustomize.py` hands over.

A fork is a real process, with the command's arguments, environment, streams and namespaces. It is not the child of
what started it, so tests of process trees, terminals, memory or imports are marked `cold`.
"""

import ctypes
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys

from sitecustomize import NAMESPACES, inheritance

LIBRARIES = (
    *("torch._dynamo", "torch.distributed.run", "torch.distributed.checkpoint", "torch.distributed.fsdp"),
    *("transformers.models.auto.modeling_auto", "transformers.models.auto.tokenization_auto"),
    *("transformers.models.llama.modeling_llama", "peft", "bitsandbytes", "deepspeed", "accelerate.commands.launch"),
    *("launcher.api.job", "launcher.plan.planner", "launcher.tasks.causal_lm.workload", "launcher.train.worker"),
    *(
        "launcher.tasks.causal_lm.export",
        "launcher.tasks.causal_lm.build",
        "launcher.results.frugal",
        "launcher.train.strategies.zero",
    ),
)
LIBC = ctypes.CDLL(None)


def die_with_parent():
    LIBC.prctl(1, signal.SIGKILL)


def next_connection(listener):
    """Returns in a fork, once for each."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            die_with_parent()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()


def enters(namespaces):
    own = [os.stat(f"/proc/self/ns/{name}").st_ino for name in NAMESPACES]
    return all(os.fstat(each).st_ino in own or LIBC.setns(each, 0) == 0 for each in namespaces)


def report_end(connection, fork):
    """If the stand-in goes first, the fork dies with this process."""
    if connection not in select.select([connection, os.pidfd_open(fork)], [], [])[0]:
        connection.send(str(os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])).encode())
    os._exit(0)


def become(request, streams):
    os.setsid()
    die_with_parent()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    sys.stdout, sys.stderr = (os.fdopen(number, "w", buffering=1, closefd=False) for number in (1, 2))
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])


def run(command):
    if command[0] == "-m":
        sys.path[0], sys.argv = os.getcwd(), command[1:]
        sys.modules.pop(command[1], None)
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.path[0], sys.argv = os.path.dirname(command[0]), command
        runpy.run_path(command[0], run_name="__main__")


def spare_forks_the_libraries():
    """Two things take seconds in a fork, only because it holds every library."""
    # A collection would write to each of their objects, and so copy its page.
    gc.freeze()
    gc.freeze = gc.unfreeze = lambda: None
    # torchrun labels its events through `inspect.stack`, which searches every module for each frame.
    rendezvous = importlib.import_module("torch.distributed.elastic.rendezvous.dynamic_rendezvous")
    rendezvous.get_method_name = lambda depth=2: ""


def serve(descriptor):
    die_with_parent()
    inherited = inheritance()
    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    spare_forks_the_libraries()
    gc.enable()
    with next_connection(socket.socket(fileno=descriptor)) as connection:
        message, descriptors, *_ = socket.recv_fds(connection, 2**20, 3 + len(NAMESPACES))
        request = json.loads(message)
        if request["inherited"] != inherited or not enters(descriptors[3:]):
            os._exit(0)
        if fork := os.fork():
            report_end(connection, fork)
        become(request, descriptors[:3])
        for each in descriptors:
            os.close(each)
        connection.send(str(os.getpid()).encode())
    run(request["command"])


if __name__ == "__main__":
    serve(int(sys.argv[1]))

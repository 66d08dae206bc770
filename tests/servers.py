"""A package's own server, in a process of its own that listens on 127.0.0.1."""

import json
import os
import socket
import subprocess
import sys
import time

HOST = "127.0.0.1"
_MAIN = """
import sys, threading, json, os, backend_cuda
from {module} import main

def report():
    sys.stdin.read()
    print(json.dumps(backend_cuda.stats()), flush=True)
    os._exit(0)

threading.Thread(target=report, daemon=True).start()
main()
"""


class Server:
    """Runs ``main`` of ``module`` on the active backend. Leaving its context kills it."""

    def __init__(self, module, checkpoint):
        with socket.socket() as free:
            free.bind((HOST, 0))
            self.port = free.getsockname()[1]
        options = "--model", str(checkpoint), "--host", HOST, "--port", str(self.port)
        command = [sys.executable, "-c", _MAIN.format(module=module), *options]
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()

    def wait_until_listening(self):
        while self.process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex((HOST, self.port)) == 0:
                    return
            time.sleep(0.1)

    def stop(self):
        """Return the server's ``stats()``."""
        return json.loads(self.process.communicate()[0].splitlines()[-1])

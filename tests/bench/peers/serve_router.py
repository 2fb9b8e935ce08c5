"""Hosts a router for the benchmark, and says when it has found its worker: serve_router.py PACKAGE MODEL_URL"""

import json
import os
import socket
import sys
import time
import urllib.request


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def announce(url):
    body = json.dumps({"model": "fake", "messages": [{"role": "user", "content": "Hello"}]}).encode()
    request = urllib.request.Request(url + "/v1/chat/completions", body, {"Content-Type": "application/json"})
    for _ in range(600):
        try:
            urllib.request.urlopen(request).close()
        except OSError:
            time.sleep(0.1)
        else:
            print(json.dumps({"url": url}), flush=True)
            return


package, model = sys.argv[1:]
port = free_port()
if os.fork() == 0:
    announce(f"http://127.0.0.1:{port}")
    sys.exit()

flags = ["--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
flags += ["--worker-urls", model, "--policy", "round_robin", "--log-level", "error"]
if package == "smg":
    flags.append("--disable-tokenizer-autoload")
os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
os.execv(sys.executable, [sys.executable, "-m", f"{package}.launch_router", *flags])

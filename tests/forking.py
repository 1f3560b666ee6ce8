"""`python`, without the seconds that each stage would spend importing torch and transformers.

`forking.py SOCKET` serves: it loads those libraries, never quantplan, and forks for each request.
`forking.py SOCKET SCRIPT ARGS...` runs SCRIPT in such a fork, with the caller's streams, folder,
environment and process group.
"""

import json
import os
import signal
import socket
import sys

LIBRARIES = """
    transformers.models.llama.modeling_llama transformers.models.auto.modeling_auto
    transformers.models.auto.tokenization_auto compressed_tensors pyarrow.parquet
    pyarrow.dataset pyarrow.compute jsonschema ruamel.yaml matplotlib.figure dvc.repo
"""


def request(address, arguments):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the fork gets it too, and answers for both
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        message = json.dumps([arguments, dict(os.environ), os.getpgid(0)])
        socket.send_fds(server, [message.encode()], [0, 1, 2, os.open(".", os.O_RDONLY)])
        return (server.recv(1) or b"\xff")[0]


def run(client):
    import runpy
    import traceback

    message, (*streams, folder), _, _ = socket.recv_fds(client, 1 << 20, 4)
    sys.argv, environment, group = json.loads(message)
    os.setpgid(0, group)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        return stop.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
    return 0


def answer(client):
    script = os.fork()
    if not script:
        os._exit(run(client))
    client.send(bytes([os.waitstatus_to_exitcode(os.waitpid(script, 0)[1]) & 255]))


def serve(address):
    import gc

    gc.disable()
    for name in LIBRARIES.split():
        __import__(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(address, family=socket.AF_UNIX) as server:
        print("ready", flush=True)
        while True:
            with server.accept()[0] as client:
                if not os.fork():
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    try:
                        answer(client)
                    finally:
                        os._exit(1)


if __name__ == "__main__":
    sys.exit(request(sys.argv[1], sys.argv[2:]) if sys.argv[2:] else serve(sys.argv[1]))

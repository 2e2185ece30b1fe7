"""A `python` that starts with torch, transformers and the other slow libraries already imported.

Importing them takes over ten seconds, and the tests start hundreds of processes. So a server imports them once, and
`python tests/warm.py -c CODE` or `-m MODULE` asks it for a fork, which takes over the caller's streams, folder and
environment. The server never imports memlab. A library that reads a variable on import sees the server's.
"""

import json
import os
import signal
import socket
import sys
from contextlib import contextmanager, suppress

PYTHON = [sys.executable, "-S", __file__]
ADDRESS = "MEMLAB_WARM_SERVER"
REFUSED = 77  # the exit status of a fork that asked for the hub while it was shut
PRELOADED = """
    datasets faker ipykernel.kernelapp matplotlib.pyplot nbdev.test nltk.stem.porter openai pandas papermill peft
    scipy.stats seaborn sklearn.linear_model transformers.models.auto.tokenization_auto
    transformers.models.gpt_neox.modeling_gpt_neox transformers.models.llama.modeling_llama trl.trainer.grpo_trainer
""".split()  # noqa: SIM905


def ask():
    """Stand in for the fork: pass Ctrl-C on to it, and end as it ends."""
    with socket.socket(socket.AF_UNIX) as server, server.makefile("rw") as lines:
        server.connect(os.environ[ADDRESS])
        socket.send_fds(server, [b"."], [0, 1, 2])
        print(json.dumps([sys.argv[1:], os.getcwd(), dict(os.environ)]), file=lines, flush=True)  # noqa: PTH109
        fork = int(lines.readline())
        signal.signal(signal.SIGINT, lambda number, frame: os.kill(fork, number))
        sys.exit(int(lines.readline() or 1))


def run(option, program, *arguments):
    """Do what `python` does with these arguments, short of its slow clearing up. Returns the exit status."""
    import atexit
    import runpy
    import traceback
    import types

    sys.argv, status = [option, *arguments], 0
    try:
        if option == "-m":
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            sys.modules["__main__"] = main = types.ModuleType("__main__")
            exec(program, vars(main))
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        status = traceback.format_exc()
    if not isinstance(status, int):
        print(status, file=sys.stderr)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    return status if isinstance(status, int) else 1


def answer(caller):
    """In a fork, become the process that `caller` asks for."""
    import threading

    import hub

    def refuse():
        print(REFUSED, file=lines, flush=True)
        os._exit(REFUSED)

    def end_with_the_caller():
        with suppress(OSError):
            caller.recv(1)
        os._exit(1)

    for number, given in enumerate(socket.recv_fds(caller, 1, 3)[1]):
        os.dup2(given, number)
        os.close(given)
        name = ("stdin", "stdout", "stderr")[number]
        stream = os.fdopen(number, "w" if number else "r", 1, "utf-8", "backslashreplace", closefd=False)
        vars(sys).update({name: stream, f"__{name}__": stream})
    lines = caller.makefile("rw")
    arguments, folder, environment = json.loads(lines.readline())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    hub.connect(refuse)
    sys.path[:1] = [folder, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=end_with_the_caller, daemon=True).start()
    print(os.getpid(), file=lines, flush=True)
    print(run(*arguments), file=lines, flush=True)


def serve(listener):
    """Fork for each caller until standard input closes. Nothing is imported before the first one comes."""
    import gc
    import importlib
    import select

    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        gc.disable()
        for name in PRELOADED:
            importlib.import_module(name)
        gc.freeze()  # or each fork's first collection would copy all that was imported
        gc.enable()
        with listener.accept()[0] as caller:
            if not os.fork():
                try:
                    listener.close()
                    answer(caller)
                finally:
                    os._exit(0)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


@contextmanager
def serving():
    """Meanwhile, this process and its children can use the server."""
    import subprocess
    import tempfile

    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        os.environ[ADDRESS] = f"{folder}/socket"
        listener.bind(os.environ[ADDRESS])
        listener.listen()
        command = [sys.executable, __file__, "--serve", str(listener.fileno())]
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], start_new_session=True):
            listener.close()
            yield


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[2]))) if sys.argv[1] == "--serve" else ask()

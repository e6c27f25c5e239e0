"""A `lmkit` and a `python` that start at once: each call is forked from a process that has torch.

python warm.py SOCKET              serves until its standard input ends
python warm.py SOCKET PROGRAM ...  runs `lmkit` or a script there, with this process' streams
"""

import json
import os
import socket
import sys

IMPORTED_LATE = """
    huggingface_hub._snapshot_download lmkit.models.families.lstm lmkit.models.families.t5
    matplotlib.backends.backend_agg matplotlib.figure numpy.ctypeslib numpy.ma pandas
    pyarrow.parquet rouge_score.rouge_scorer sacrebleu
"""


def call(address, words):
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(address)
        socket.send_fds(line, [b"."], [0, 1, 2])
        line.sendall(json.dumps([os.getcwd(), dict(os.environ), words]).encode() + b"\n")  # noqa: PTH109
        sys.exit(int(line.recv(8) or 1))


def answer(line):
    import runpy
    import traceback

    from lmkit_cli.main import main

    for number, stream in enumerate(socket.recv_fds(line, 1, 3)[1]):
        os.dup2(stream, number)
    folder, environment, sys.argv = json.loads(line.makefile().readline())
    os.chdir(folder)
    os.environ.update(environment)
    code = 0
    try:
        main() if sys.argv[0] == "lmkit" else runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as exit:
        code = exit.code or 0
        if isinstance(code, str):
            print(code, file=sys.stderr)
            code = 1
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    line.sendall(str(code).encode())
    os._exit(0)


def note_scores():
    """Keeps what each `lmkit score` finds in scores.jsonl, for tests to compare with the tables."""
    from lmkit.commands import score

    def noting(scoring=score.score, **options):
        with open("scores.jsonl", "a") as file:  # noqa: PTH123
            print(json.dumps(found := scoring(**options)), file=file)
        return found

    score.score = noting


def warm_up():
    """Does once what every call would do. Nothing here may start a thread, which a fork lacks."""
    import gc
    from contextlib import redirect_stderr, redirect_stdout, suppress
    from functools import cache
    from importlib import import_module
    from io import StringIO

    import torch
    import typer
    from lmkit_cli import main

    for name in IMPORTED_LATE.split():
        import_module(name)
    torch.set_num_threads(1)
    torch.optim.AdamW([torch.zeros(1)]).step()
    main.build_app, typer.main.get_command = cache(main.build_app), cache(typer.main.get_command)
    for name in (
        "preprocess",
        "pretrain",
        "finetune",
        "predict",
        "generate",
        "score",
        "search",
        "inspect",
    ):
        with suppress(SystemExit), redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            main.main([name, "--device", "none"])
    note_scores()
    gc.freeze()


def serve(address):
    import select
    import signal

    warm_up()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(address, family=socket.AF_UNIX) as server:
        print("ready", flush=True)
        while server in select.select([server, sys.stdin], [], [])[0]:
            with server.accept()[0] as line:
                if not os.fork():
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    answer(line)


if __name__ == "__main__":
    call(sys.argv[1], sys.argv[2:]) if sys.argv[2:] else serve(sys.argv[1])

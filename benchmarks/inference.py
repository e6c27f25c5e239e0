"""Times lmkit against transformers and CTranslate2 on a CPU, and compares their outputs.

    python benchmarks/inference.py summarise ARTICLES --count 16
    python benchmarks/inference.py continue TEXTS --count 16 --peers ctranslate2
    python benchmarks/inference.py translate SENTENCES --model FOLDER --peers ctranslate2
    python benchmarks/inference.py tag CONLL_FILE --precisions fp32 int8

Each system is timed as a whole process, loading included, on the same threads. A peer gets the
batch size that was fastest in a trial on the first inputs, and a model converted beforehand.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import mean

import peers
from common import CUT, LMKIT, race, timed

from lmkit.io.readers.inputs import Inputs, ReadOptions
from lmkit.io.readers.lines import read_lines
from lmkit.io.readers.tagged import read_tagged

OWN = {
    "summarise": f"generate --beam {peers.BEAM} --no-repeat-ngram {peers.BLOCKED}",
    "continue": f"generate --min-len {peers.NEW_TOKENS} --max-len {peers.NEW_TOKENS}",
    "translate": f"generate --beam {peers.BEAM} --max-len {peers.LONGEST_TRANSLATION}",
    "tag": "predict",
}
# The batch sizes to try, and on how many inputs.
TRIALS = {
    ("transformers", "summarise"): ([1, 4], 4),
    ("transformers", "continue"): ([16], 16),
    ("transformers", "tag"): ([16, 32, 128], 512),
    ("ctranslate2", "summarise"): ([4, 8, 16], 16),
    ("ctranslate2", "translate"): ([16, 32, 64, 128], 1000),
    ("ctranslate2", "continue"): ([16], 16),
}
PROMPT_WORDS = 24


def inputs_of(job: str, path: Path) -> list[str]:
    if job == "tag":
        sentences = read_tagged(Inputs(ReadOptions(), (str(path),)))
        return [json.dumps({"words": each.words}) for each in sentences]
    lines = [line.strip() for line in read_lines(path)]
    return [" ".join(line.split()[:PROMPT_WORDS]) for line in lines] if job == "continue" else lines


def written(path: Path, lines: list[str]) -> Path:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def peer_system(
    peer: str, options: argparse.Namespace, precision: str, lines: list[str], folder: Path
) -> dict:
    job, extra = options.job, []
    if peer == "ctranslate2":
        extra = [folder / precision, {"fp32": "float32", "int8": "int8"}[precision]]
        convert = ("--model", options.model, "--copy_files", "tokenizer.json", "--output_dir")
        timed(
            "-m",
            "ctranslate2.converters.transformers",
            *convert,
            extra[0],
            "--quantization",
            extra[1],
        )
    sizes, count = TRIALS[peer, job]
    sizes = sorted({min(size, len(lines)) for size in options.peer_batches or sizes})
    if len(sizes) > 1:
        trial = written(folder / "trial", lines[:count])
        seconds = {n: timed(peers.__file__, peer, job, trial, n, *extra).seconds for n in sizes}
        print(f"trial of {peer}:", ", ".join(f"batch {n} {s:.1f} s" for n, s in seconds.items()))
        sizes.sort(key=seconds.__getitem__)
    command = (peers.__file__, peer, job, folder / "inputs", sizes[0], *extra)
    return {f"{peer} {precision}, batch {sizes[0]}": command}


def compare(options: argparse.Namespace, folder: Path) -> None:
    options.model = options.model or peers.MODELS[options.job]
    job, lines = options.job, inputs_of(options.job, options.inputs)[: options.count]
    own = (*LMKIT, *OWN[job].split(), "--model", options.model, "--device", "cpu")
    own += ("--input", written(folder / "inputs", lines))
    own += CUT * (job != "tag")
    own += ("--batch-size", 1) * options.one_by_one
    systems = {f"lmkit {each}": (*own, "--precision", each) for each in options.precisions}
    most = 1 if options.one_by_one else None
    for peer in options.peers:
        # CTranslate2 has no bf16 on a CPU.
        shared = [each for each in options.precisions if each != "bf16"]
        for precision in shared if peer == "ctranslate2" else ["fp32"]:
            if (peer, job) in TRIALS:
                systems |= peer_system(peer, options, precision, lines[:most], folder)
    timings = race(systems, options.rounds)
    for timing in timings.values() if job == "tag" else ():
        tagged = ({name: json.loads(x)[name] for name in ("words", "tags")} for x in timing.lines)
        timing.lines[:] = list(map(json.dumps, tagged))
    first = next(iter(timings.values()))
    for number, (name, timing) in enumerate(timings.items()):
        same = sum(a == b for a, b in zip(first.lines, timing.lines, strict=True))
        ratios = [
            f"{timing.seconds / timings[f'lmkit {each}'].seconds:.2f}"
            for each in options.precisions
        ]
        words = mean(len(line.split()) for line in timing.lines)
        print(f"{name}: {timing}; {' and '.join(ratios)} x lmkit's time")
        print(f"  {same} of {len(lines)} outputs as the first system's; {words:.1f} words each")
        if options.keep:
            written(options.keep / f"{job}{number}.out", timing.lines)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("job", choices=OWN)
parser.add_argument("inputs", type=Path)
parser.add_argument("--count", type=int, help="inputs to take; default: all")
parser.add_argument("--peers", nargs="*", default=["transformers", "ctranslate2"])
parser.add_argument("--precisions", nargs="+", default=["fp32"], choices=["fp32", "bf16", "int8"])
parser.add_argument("--one-by-one", action="store_true", help="all systems get batches of 1")
parser.add_argument("--model", help="for translate: a folder from `lmkit convert --to hf`")
parser.add_argument("--peer-batches", nargs="+", type=int, help="the batch sizes to try")
parser.add_argument("--rounds", type=int, default=1)
parser.add_argument("--keep", type=Path, help="a folder for the outputs, to score them")
with tempfile.TemporaryDirectory() as name:
    compare(parser.parse_args(), Path(name))

"""The timed parts of gpu.py, which runs each in a process and a folder of its own."""

import io
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from training import Peer, logged_rate, random_corpus

import lmkit
from lmkit.runtime.devices import free_unused_memory, peak_memory, peak_rate
from lmkit.training.train_step import TrainStep

TINY = "--tiny" in sys.argv
SIZE, UPDATES, SHRINK = ("tiny", 3, 16) if TINY else ("large", 20, 1)
VOCABULARY = {"bert": 30522 // SHRINK, "bart": 50265 // SHRINK}
BATCH = {"bert": (128 // SHRINK, 128), "bart": (32 // SHRINK, 512)}
IS_GPU = torch.cuda.is_available()
DEVICE, PRECISION = ("cuda", "bf16") if IS_GPU else ("cpu", "fp32")
KERNELS_SHOWN, LONG_SECONDS = 16, 5

Work = Callable[[list[str]], object]


def begin_turn(is_peers: bool) -> None:
    """lmkit turns cuDNN's attention off for the whole process, and a peer may gain from it."""
    free_unused_memory()
    if IS_GPU:
        torch.cuda.reset_peak_memory_stats()
        torch.backends.cuda.enable_cudnn_sdp(is_peers)


def memory() -> str:
    return f"{peak_memory(torch.device(DEVICE)) / 1e9:.1f} GB"


def show_profile(profiler: torch.profiler.profile, seconds: float) -> None:
    """`seconds` are those of the same work with no profiler, which slows the host."""
    times, counts = Counter(), Counter()
    for event in profiler.key_averages():
        counts[event.key] += event.count
        if event.device_type.name.lower() == DEVICE and not event.is_user_annotation:
            times[event.key] += event.self_device_time_total or event.self_cpu_time_total
    waits = counts["cudaStreamSynchronize"]
    print(f"  busy for {times.total() / 1e3:.1f} of {seconds * 1e3:.1f} ms; {waits} full waits")
    for name, spent in times.most_common(KERNELS_SHOWN):
        short = name.removeprefix("void ").replace("at::native::", "")[:110]
        print(f"  {spent / 1e3:8.2f} ms {counts[name]:6} x {short}")


def our_rate(train: Callable[..., Path], folder: Path, compiled: bool, profiler=None) -> float:
    """Prints and returns tokens a second. A profiler gets the last update."""
    tokens, run = [], folder / ("profiled" if profiler else "run")

    def update(step, batches, state, dropout, plain=TrainStep.update):
        tokens.append(sum(batch.input_tokens for batch in batches.batches))
        with profiler if profiler and len(tokens) == UPDATES else nullcontext():
            return plain(step, batches, state, dropout)

    begin_turn(is_peers=False)
    with patch.object(TrainStep, "update", update):
        train(folder / "data", max_update=UPDATES, log_interval=1, compile=compiled, save_dir=run)
    print(f"lmkit{', compiled' * compiled}: {(rate := logged_rate(run)):,.0f} tokens/s, {memory()}")
    if profiler:
        show_profile(profiler, tokens[-1] / rate)
    return rate


def their_rates(folder: Path, size: int) -> tuple[list[float], float]:
    """Tokens a second, with no compiler and with one, and the most that the device could do."""
    begin_turn(is_peers=True)
    rates = [(peer := Peer(folder, size, UPDATES, DEVICE, PRECISION)).rate()]
    print(f"transformers: {rates[0]:,.0f} tokens/s, {memory()}")
    if IS_GPU:
        varies = len({inputs["input_ids"].shape for inputs, _ in peer.batches}) > 1
        # One layer's graph serves all of them. As a whole, the model takes minutes to compile.
        for layer in peer.model.modules():
            if isinstance(layer, transformers.GradientCheckpointingLayer):
                layer.forward = torch.compile(layer.forward, dynamic=varies or None)
        begin_turn(is_peers=True)
        with patch.object(torch.nn.CrossEntropyLoss, "forward", compiled_loss):
            rates.append(peer.rate())
        print(f"transformers, compiled: {rates[1]:,.0f} tokens/s, {memory()}")
    print(f"the peak: {(peak := peak_rate(peer.placement, 8192 // SHRINK)) / 1e12:.0f} TFLOP/s")
    return rates, peak / peer.operations_a_token


@torch.compile
def compiled_loss(_, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits, targets)


def race_training(train: Callable[..., Path], folder: Path, size: int) -> None:
    plain = our_rate(train, folder, compiled=False)
    lmkit.convert(folder / "run", folder / "peer", to="hf")
    theirs, most = their_rates(folder, size)
    # It comes last, as a profiler slows all later calls of the device.
    best = max(plain, our_rate(train, folder, IS_GPU, torch.profiler.profile()))
    print(f"with no compiler: {plain / theirs[0]:.2f} x, and {plain / most:.0%} of the peak")
    print(f"both at their best: {best / max(theirs):.2f} x, and {best / most:.0%} of the peak")


def pretraining(family: str, folder: Path, layers: int | None) -> None:
    size, length = BATCH[family]
    random_corpus(folder, VOCABULARY[family], int(1.3 * length * size * UPDATES))
    options = {"arch": f"{family}-{SIZE}", "layers": layers, "tokens_per_sample": length}
    options |= {"dropout_until": 1} if family == "bart" else {}
    race_training(partial(lmkit.pretrain, batch_size=size, **options), folder, size)


def untrained(family: str, folder: Path, layers: int | None) -> Path:
    (folder := folder / "untrained").mkdir()
    data = random_corpus(folder, VOCABULARY[family], 5000)
    options = {"max_update": 1, "batch_size": 1, "save_dir": folder / "run"}
    return lmkit.pretrain(data, arch=f"{family}-{SIZE}", layers=layers, **options)


def texts_of(family: str, count: int, shortest: int, longest: int) -> list[str]:
    rng, words = random.Random(0), [f"w{number}" for number in range(VOCABULARY[family] - 5)]
    return [" ".join(rng.choices(words, k=rng.randint(shortest, longest))) for _ in range(count)]


def finetuning(folder: Path, layers: int | None) -> None:
    size, model, table = 64 // SHRINK, untrained("bert", folder, layers), folder / "train.tsv"
    rows = [f"{text}\t{len(text) % 2}\n" for text in texts_of("bert", size * UPDATES, 8, 256)]
    table.write_text("".join(["sentence\tlabel\n", *rows]))
    lmkit.preprocess(dataset="SST-2", train=table, tokenizer=model, destdir=folder / "data")
    race_training(partial(lmkit.finetune, model=model, batch_size=size), folder, size)


def seconds_of(work: Work, texts: list[str]) -> float:
    """The best of several tries, as the first chooses kernels. One long try is enough."""
    seconds: list[float] = []
    while len(seconds) < 3 and sum(seconds) < LONG_SECONDS:
        began = time.perf_counter()
        work(texts)
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def their_seconds(
    exported: Path, auto: type, work: Callable, texts: list[str], ways: list[tuple[int, bool]]
) -> tuple[float, float]:
    """For the texts, sorted by length, and for one. A way is a batch size, and if cuDNN attends."""
    begin_turn(is_peers=True)
    peer = auto.from_pretrained(exported, dtype="bfloat16" if IS_GPU else "float32").to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)

    @torch.inference_mode()
    def in_batches(size: int, with_cudnn: bool, texts: list[str]) -> None:
        torch.backends.cuda.enable_cudnn_sdp(with_cudnn)
        texts = sorted(texts, key=len, reverse=True)
        for start in range(0, len(texts), size):
            batch = tokenizer(texts[start : start + size], padding=True, return_tensors="pt")
            work(peer, tokenizer, batch.to(DEVICE))

    alone = seconds_of(partial(in_batches, 1, False), texts[:1])
    seconds = {way: seconds_of(partial(in_batches, *way), texts) for way in ways}
    print("transformers:", *(f"{x:.3f} s with {way}," for way, x in seconds.items()), memory())
    return min(seconds.values()), alone


def race_inference(run: Path, ours: Callable, auto: type, theirs: Callable, texts, ways) -> None:
    exported = lmkit.convert(run, Path(run).parent / "peer", to="hf")
    peers = their_seconds(exported, auto, theirs, texts, ways)
    begin_turn(is_peers=False)
    work, inputs = partial(ours, lmkit.load(run)), (texts, texts[:1])
    own = [seconds_of(work, each) for each in inputs]
    print(f"lmkit: {memory()}")
    for each, seconds, other in zip(inputs, own, peers, strict=True):
        print(f"{len(each)} at once: {other / seconds:.2f} x; {seconds:.4f} s, and {other:.4f} s")
        activity = getattr(torch.profiler.ProfilerActivity, DEVICE.upper())
        with torch.profiler.profile(activities=[activity]) as profiler:
            work(each)
        show_profile(profiler, seconds)


def embedding(folder: Path, layers: int | None) -> None:
    def theirs(peer, tokenizer, batch) -> None:
        real = batch["attention_mask"][..., None]
        ((peer(**batch).last_hidden_state * real).sum(1) / real.sum(1)).cpu()

    texts = texts_of("bert", 4096 // SHRINK**2, 8, 256)
    ways = [(64 // SHRINK, False), (256 // SHRINK, False), (256 // SHRINK, True)]
    run, auto = untrained("bert", folder, layers), transformers.AutoModel
    race_inference(run, lambda model, texts: model.encode(texts), auto, theirs, texts, ways)


def generation(folder: Path, layers: int | None) -> None:
    length, count = 80 // SHRINK, 8 if layers or TINY else 512

    def ours(model, texts: list[str]) -> None:
        model.generate(texts, beam=5, no_repeat_ngram=3, min_len=length, max_len=length)

    def theirs(peer, tokenizer, batch) -> None:
        lengths = {"min_length": length + 1, "max_length": length + 2}
        tokenizer.batch_decode(
            peer.generate(**batch, num_beams=5, no_repeat_ngram_size=3, **lengths)
        )

    run, auto = untrained("bart", folder, layers), transformers.AutoModelForSeq2SeqLM
    # cuDNN would compile its attention again for each step's length.
    ways = [(count // 8, False), (count // 4, False)]
    race_inference(run, ours, auto, theirs, texts_of("bart", count, 300, 700), ways)


def perform(name: str, layers: int | None) -> None:
    parts = {family: partial(pretraining, family) for family in VOCABULARY}
    parts |= {each.__name__: each for each in (finetuning, embedding, generation)}
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        parts[name](Path(folder), layers)


if __name__ == "__main__":
    if IS_GPU:
        with redirect_stdout(io.StringIO()):
            perform(sys.argv[1], layers=2)
        free_unused_memory()
    Path("ready").touch()
    sys.stdin.read()
    perform(sys.argv[1], layers=None)

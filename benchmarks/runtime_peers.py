"""ONNX Runtime and OpenVINO as peers for runtimes.py. Only `export` imports torch.

python runtime_peers.py export MODEL FOLDER TEXTS
python runtime_peers.py trial FOLDER PEER PRECISION INPUTS
python runtime_peers.py embed FOLDER SETTINGS TEXTS OUTPUT
python runtime_peers.py serve FOLDER SETTINGS PORT
"""

import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from threading import local

import numpy as np
from tokenizers import Tokenizer

INPUTS = ("input_ids", "attention_mask", "token_type_ids")
BATCH_SIZES, CALIBRATION_TEXTS = (1, 2, 4, 8, 16, 32, 64), 300
THREADS = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count())
GRAPHS = {
    ("onnxruntime", "fp32"): ("plain.onnx", "fused.onnx"),
    ("onnxruntime", "int8"): ("plain-int8.onnx", "fused-int8.onnx"),
    ("openvino", "fp32"): ("plain.xml",),
    ("openvino", "bf16"): ("plain.xml",),
    ("openvino", "int8"): ("static-int8.xml",),
}
Run = Callable[[dict[str, np.ndarray]], np.ndarray]


def export(source: str, folder: str, texts: str) -> None:
    """Writes each peer's graphs. They end in the head, or in the mean of the tokens' states."""
    import nncf
    import onnx
    import openvino
    import torch
    import transformers
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    config, out = transformers.AutoConfig.from_pretrained(source), Path(folder)
    has_head = config.architectures[0].endswith("ForSequenceClassification")
    kind = transformers.AutoModelForSequenceClassification if has_head else transformers.AutoModel

    def attend(self, states, attention_mask, **_):
        query, key, value = (
            layer(states).view(*states.shape[:2], self.num_attention_heads, width).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        weights = (query @ key.transpose(2, 3) / width**0.5 + attention_mask).softmax(-1)
        return (weights @ value).transpose(1, 2).reshape(
            *states.shape[:2], config.hidden_size
        ), None

    # ONNX Runtime fuses attention only in the form that earlier versions of transformers gave it.
    transformers.models.bert.modeling_bert.BertSelfAttention.forward = attend
    width = config.hidden_size // config.num_attention_heads

    class Whole(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = kind.from_pretrained(source, attn_implementation="eager")

        def forward(self, ids, mask, segments):
            hidden = (1.0 - mask[:, None, None, :].float()) * -10000.0
            found = self.model(input_ids=ids, attention_mask=hidden, token_type_ids=segments)[0]
            if has_head:
                return found
            return (found * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    own = transformers.AutoTokenizer.from_pretrained(source).backend_tokenizer
    own.no_padding()
    own.enable_truncation(config.max_position_embeddings)
    own.save(str(out / "tokenizer.json"))
    samples = [padded([each]) for each in own.encode_batch(read_inputs(texts)[:CALIBRATION_TEXTS])]
    example = padded(own.encode_batch(["A text.", "Another, longer text."]))
    torch.onnx.export(
        Whole().eval(),
        tuple(map(torch.from_numpy, example.values())),
        out / "plain.onnx",
        input_names=list(INPUTS),
        dynamic_axes={name: {0: "batch", 1: "length"} for name in INPUTS},
        dynamo=False,
        opset_version=17,
    )
    sizes = {"num_heads": config.num_attention_heads, "hidden_size": config.hidden_size}
    fused = optimize_model(str(out / "plain.onnx"), "bert", **sizes)
    assert fused.get_fused_operator_statistics()["Attention"] == config.num_hidden_layers
    fused.save_model_to_file(str(out / "fused.onnx"))
    for name in ("plain", "fused"):
        types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        paths = (out / f"{name}.onnx", out / f"{name}-int8.onnx")
        quantize_dynamic(*paths, per_channel=True, extra_options=types)
    plain = openvino.Core().read_model(out / "plain.onnx")
    openvino.save_model(plain, out / "plain.xml", compress_to_fp16=False)
    static = nncf.quantize(plain, nncf.Dataset(samples), model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(static, out / "static-int8.xml", compress_to_fp16=False)


def read_inputs(path: str) -> list:
    """Each line has a `text`, and may have a `query` that goes before it."""
    rows = map(json.loads, Path(path).read_text("utf-8").splitlines())
    return [(row["query"], row["text"]) if "query" in row else row["text"] for row in rows]


def padded(encodings: list) -> dict[str, np.ndarray]:
    arrays = np.zeros((3, len(encodings), max(map(len, encodings))), np.int64)
    for row, each in enumerate(encodings):
        arrays[:, row, : len(each)] = each.ids, each.attention_mask, each.type_ids
    return dict(zip(INPUTS, arrays, strict=True))


def onnxruntime_run(graph: Path, precision: str, streams: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS // streams
    session = onnxruntime.InferenceSession(graph, options)
    return lambda batch: session.run(None, batch)[0]


def openvino_run(graph: Path, precision: str, streams: int) -> Run:
    import openvino

    config = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": THREADS}
    config["CACHE_DIR"] = str(graph.with_name("cache"))
    if precision != "int8":
        config["INFERENCE_PRECISION_HINT"] = {"fp32": "f32", "bf16": "bf16"}[precision]
    model, own = openvino.Core().compile_model(graph, "CPU", config), local()

    def run(batch: dict[str, np.ndarray]) -> np.ndarray:
        if not hasattr(own, "request"):
            own.request = model.create_infer_request()
        return own.request.infer(batch, share_inputs=True)[0]

    return run


class Peer:
    """`streams` batches run at once, and share the cores."""

    def __init__(self, folder: str, peer: str, precision: str, graph: str, streams: int) -> None:
        opened = {"onnxruntime": onnxruntime_run, "openvino": openvino_run}[peer]
        self.run = opened(Path(folder, graph), precision, streams)
        self.tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        self.map = ThreadPoolExecutor(streams).map if streams > 1 else map

    def __call__(self, inputs: list, size: int) -> np.ndarray:
        encodings = self.tokenizer.encode_batch_fast(inputs)
        order = np.argsort([-len(each) for each in encodings], kind="stable")
        batches = ([encodings[n] for n in order[x : x + size]] for x in range(0, len(order), size))
        found = np.concatenate(list(self.map(lambda batch: self.run(padded(batch)), batches)))
        return found[np.argsort(order)]


def trial(folder: str, peer: str, precision: str, path: str) -> None:
    """Prints the fastest settings for these inputs."""
    inputs, seconds = read_inputs(path), {}
    sizes = [size for size in BATCH_SIZES if size <= len(inputs)]
    for graph, streams in product(GRAPHS[peer, precision], {1, THREADS}):
        model = Peer(folder, peer, precision, graph, streams)
        model(inputs[:8], 4)
        for size in sizes * max(20 // len(inputs), 1):
            began = time.perf_counter()
            model(inputs, size)
            key, taken = (peer, precision, graph, streams, size), time.perf_counter() - began
            seconds[key] = min(seconds.get(key, taken), taken)
    print(json.dumps(min(seconds, key=seconds.get)))


def embed(folder: str, settings: str, path: str, output: str) -> None:
    *rest, size = json.loads(settings)
    np.save(output, Peer(folder, *rest)(read_inputs(path), size))


def serve(folder: str, settings: str, port: str) -> None:
    import uvicorn
    from fastapi import FastAPI
    from fastapi.responses import JSONResponse

    *rest, size = json.loads(settings)
    app, model = FastAPI(), Peer(folder, *rest)

    @app.post("/v1/embeddings")
    def embeddings(body: dict) -> JSONResponse:
        vectors = model([body["input"]], size)
        return JSONResponse({"data": [{"embedding": x} for x in vectors.tolist()]})

    @app.post("/v1/rerank")
    def rerank(body: dict) -> JSONResponse:
        scores = model([(body["query"], text) for text in body["documents"]], size)[:, 0]
        ranked = [{"index": int(n), "relevance_score": float(scores[n])} for n in scores.argsort()]
        return JSONResponse({"results": ranked[::-1]})

    uvicorn.run(app, port=int(port), log_level="warning")


if __name__ == "__main__":
    {job.__name__: job for job in (export, trial, embed, serve)}[sys.argv[1]](*sys.argv[2:])

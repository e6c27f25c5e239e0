"""Writes model.onnx with torch's exporter, and checks it in ONNX Runtime."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tokenizers
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lmkit.checkpoints.hf import exporting
from lmkit.checkpoints.onnx.graph import PaddedEncoder
from lmkit.data.examples import Sequence, joined, pack
from lmkit.errors import LmkitError
from lmkit.io.files import read_json, write_json
from lmkit.models.bundle import Bundle
from lmkit.models.hf_layout import HfLayout
from lmkit.progress import log

_EXTRA = ("onnx", "onnxscript", "onnxruntime")
_OPSET = 18
_TEXTS = (
    "The parcel came on Monday, two days early, and nothing in it was broken.",
    "Is it far?",
    "Our teacher moved from Lisbon to Oslo in 1998 and still misses the sun.",
)
_TOLERANCE = {"fp32": 2e-3, "int8": 0.5}
"""Of the outputs' root mean square, or of 1 if that is smaller."""


def require_onnx() -> None:
    if not all(map(find_spec, _EXTRA)):
        raise LmkitError(f"--to onnx needs `pip install {' '.join(_EXTRA)}`, lmkit's extra `onnx`")


def export_onnx(bundle: Bundle, folder: Path, precision: str) -> None:
    graph, path = PaddedEncoder(bundle).eval().requires_grad_(False), folder / "model.onnx"
    with _without_the_libraries_notices():
        if precision == "int8":
            with TemporaryDirectory() as scratch:
                _write_graph(graph, bundle, Path(scratch, path.name))
                _quantize(Path(scratch, path.name), path)
        else:
            _write_graph(graph, bundle, path)
    _check(graph, bundle, path, _TOLERANCE[precision])
    _write_settings(bundle, graph.input_names, folder)


@contextmanager
def _without_the_libraries_notices() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _samples(bundle: Bundle, longest: int) -> list[Sequence]:
    """Two pairs and two single texts, all of different lengths."""
    first, second, third = (joined(ids) for ids in bundle.tokenizer.encode([*_TEXTS]))
    room = (longest - bundle.family.template(bundle.tokenizer).overhead(2)) // 2
    long = np.resize(joined(third, first), room)
    inputs = [[second[:room], long], [first[: room - 1]], [second[:1]], [third[:2], first[:3]]]
    return [bundle.family.frame(bundle.tokenizer, texts) for texts in inputs]


def _padded(sequences: list[Sequence], graph: PaddedEncoder) -> dict[str, Tensor]:
    sides: dict[str, list[Any]] = {
        "input_ids": [each.ids for each in sequences],
        "attention_mask": [np.ones_like(each.ids) for each in sequences],
        "token_type_ids": [each.segments for each in sequences],
    }
    padded = {
        x: pad_sequence([torch.tensor(y).long() for y in sides[x]], True) for x in graph.input_names
    }
    return {x: y.unflatten(0, (2, -1)) for x, y in padded.items()} if graph.has_choices else padded


def _write_graph(graph: PaddedEncoder, bundle: Bundle, path: Path) -> None:
    inputs = _padded(2 * _samples(bundle, min(bundle.config.positions, 21)), graph)
    axes = ["batch_size", *["num_choices"] * graph.has_choices, "sequence_length"]
    # This first pass also makes the model's constants, which must be real tensors.
    outputs = list(graph(**inputs))
    program: Any = torch.onnx.export(
        graph,
        kwargs=inputs,
        input_names=graph.input_names,
        output_names=outputs,
        dynamic_shapes={name: dict(enumerate(axes)) for name in inputs},
        opset_version=_OPSET,
        dynamo=True,
        verbose=False,
    )
    # The exporter notes the source line of each node, with this machine's paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.model.graph.metadata_props.clear()
    program.save(path)


def _quantize(source: Path, path: Path) -> None:
    """Weights get seven bits, as sums of eight overflow on processors without VNNI."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(source)
    del model.graph.value_info[:]  # The quantiser transposes weights, and leaves their shapes.
    is_large = sum(file.stat().st_size for file in source.parent.iterdir()) > 2 << 30
    quantize_dynamic(
        model, path, per_channel=True, reduce_range=True, use_external_data_format=is_large
    )


def _check(graph: PaddedEncoder, bundle: Bundle, path: Path, tolerance: float) -> None:
    """On another batch and other lengths than the export saw, against lmkit's packed model."""
    import onnxruntime

    sequences = _samples(bundle, min(bundle.config.positions, 200))
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    found = session.run(None, {x: y.numpy() for x, y in _padded(sequences, graph).items()})
    ours, theirs = [], []
    for row, sequence in enumerate(sequences):
        states = graph.model(pack([sequence]))[None]
        expected = graph.outputs(states, torch.ones(states.shape[:2])).values()
        for own, output in zip(expected, found, strict=True):
            output = output.reshape(-1, 1) if graph.has_choices else output
            ours.append(own.numpy().ravel())
            theirs.append(output[row, : own.size(1)].ravel())
    expected_values, values = np.concatenate(ours), np.concatenate(theirs)
    size = max(float(np.sqrt(np.mean(expected_values**2))), 1)
    error = float(np.sqrt(np.mean((values - expected_values) ** 2))) / size
    if not error <= tolerance:
        advice = "; leave out --precision int8" * (tolerance == _TOLERANCE["int8"])
        raise LmkitError(
            f"in ONNX Runtime the outputs are off by {error:.2g} of their size{advice}"
        )
    log.info("checked in ONNX Runtime: the outputs are lmkit's to within %.1g of their size", error)


def _write_settings(bundle: Bundle, input_names: list[str], folder: Path) -> None:
    """A model that transformers cannot hold still gets its labels, and a tokenizer."""
    layout, settings = HfLayout(), exporting.label_settings(bundle)
    with suppress(LmkitError):
        settings = exporting.exported_settings(bundle, own := exporting.layout_for_export(bundle))
        exporting.export_beside_weights(bundle, own, folder)
    write_json(folder / "config.json", settings)
    layout.reads_segments = "token_type_ids" in input_names
    exporting.export_tokenizer(bundle, layout, folder)

    # With these, the `tokenizers` library alone makes a batch.
    own_settings = read_json(folder / "tokenizer_config.json")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_truncation(
        own_settings["model_max_length"], direction=own_settings["truncation_side"]
    )
    padding = own_settings["pad_token"]
    backend.enable_padding(pad_id=backend.token_to_id(padding), pad_token=padding)
    backend.save(str(folder / "tokenizer.json"), pretty=False)

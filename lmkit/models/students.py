"""Makes a student: a model cut down to some of its blocks."""

from dataclasses import replace

from lmkit.errors import LmkitError
from lmkit.models.building import meta_model
from lmkit.models.draft import Draft
from lmkit.models.family import Family
from lmkit.nn.stack import Stack
from lmkit.progress import log


def keep_layers(draft: Draft, layers: int | None, decoder_layers: int | None) -> None:
    """`layers` is the depth of the only stack, or of the encoder."""
    config, weights = draft.config, draft.model.state_dict()
    if decoder_layers and not config.decoder_layers:
        raise LmkitError(
            "--keep-decoder-layers needs two stacks; for this model, use --keep-layers"
        )
    smaller = replace(
        config,
        layers=layers or config.layers,
        decoder_layers=decoder_layers or config.decoder_layers,
    )
    student = meta_model(smaller, draft.metadata.heads)
    first = "encoder" if config.decoder_layers else "stack"
    for name, flag, count in (
        (first, "--keep-layers", layers),
        ("stack", "--keep-decoder-layers", decoder_layers),
    ):
        if not count:
            continue
        whole: Stack = getattr(draft.model, name)
        if count > whole.depth:
            raise LmkitError(f"{flag} {count} is more than the model's {whole.depth}")
        kept = evenly_spaced(count, whole.depth, draft.family)
        cut: Stack = getattr(student, name)
        # A block that serves several layers, as in ALBERT, comes from the first of them.
        for number, block in enumerate(cut.blocks):
            source = whole.layers()[kept[cut.layers().index(block)]]
            weights |= source.state_dict(prefix=f"{name}.blocks.{number}.")
        numbers = ", ".join(str(layer + 1) for layer in kept)
        log.info("%s keeps the blocks %s of %d", flag, numbers, whole.depth)
    draft.rebuild(smaller, {name: weights[name] for name in student.state_dict()})


def evenly_spaced(count: int, depth: int, family: Family) -> list[int]:
    """Layers from the first to the last. Each is the nearest that attends as its new place does.

    That matters where local and global layers take turns, as in ModernBERT.
    """
    kept, windows = [0], [family.attention_rule(layer).window for layer in range(depth)]
    for place in range(1, count):
        ideal = place * (depth - 1) / (count - 1)
        free = range(kept[-1] + 1, depth - count + place + 1)
        alike = [x for x in free if windows[x : x + count - place] == windows[place:count]]
        kept.append(min(alike, key=lambda layer: abs(layer - ideal)))
    return kept

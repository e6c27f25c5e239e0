"""How much of a batch fits in memory, and what to tell a user when it does not."""

from lmkit.models.model import Model
from lmkit.runtime.devices import Placement
from lmkit.training.options import ScaleOptions, Settings


def tokens_that_fit(model: Model, longest: int, placement: Placement, scale: ScaleOptions) -> int:
    """About how many tokens' activations fit beside the weights and the optimiser."""
    config, traits = model.config, placement.traits
    attention = 3 * config.heads * longest if traits.stores_attention_weights else 0
    block = 4 * (14 * config.width + 3 * config.ffn_width + attention)
    blocks = config.source_layers + config.layers + 1.6 * config.decoder_layers
    recomputed = 2 * block + 4 * config.width * blocks
    a_token = recomputed if scale.checkpoint_activations else block * blocks
    spare = 0.65 * placement.memory() - sum(
        weight.numel() * (20 if weight.requires_grad else 6) for weight in model.parameters()
    )
    return max(min(int(spare / a_token), traits.tokens_per_micro_batch), longest)


def splits_freely(settings: Settings) -> bool:
    """Whether the user has left the size of a micro-batch to lmkit."""
    return bool(settings.batch.micro_batch_tokens) and not settings.batches.max_tokens


def memory_advice(settings: Settings, workers: int) -> str:
    """Options that need less memory and leave the size of an update as it is."""
    batch, remedies = settings.batch, []
    if splits_freely(settings) and workers == 1:
        pass  # It has tried one example at a time.
    elif batch.micro_batch_tokens:
        limits = {"--total-batch-size": batch.examples, "--total-tokens": batch.tokens}
        total = " ".join(f"{name} {size * batch.count}" for name, size in limits.items() if size)
        remedies.append(f"{total} --max-tokens {max(batch.micro_batch_tokens // 2, 1)}")
    elif batch.examples != 1:
        size = batch.examples or 2
        parts = next(divisor for divisor in range(2, size + 1) if size % divisor == 0)
        limits = {"--batch-size": batch.examples, "--max-tokens": batch.tokens}
        smaller = " ".join(f"{name} {size // parts}" for name, size in limits.items() if size)
        remedies.append(f"{smaller} --update-freq {parts * batch.count // workers}")
    if not settings.scale.checkpoint_activations:
        remedies.append("--checkpoint-activations")
    if workers > 1 and settings.scale.sharding != "fsdp":
        remedies.append("--sharding fsdp")
    if not remedies:
        return "out of memory with one example at a time; use shorter examples or a smaller model"
    ways = ", or ".join(remedies)
    return f"out of memory. To keep the same effective batch, run again with {ways}"

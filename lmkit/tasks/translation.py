"""Text to text, scored by BLEU."""

from lmkit.registry import register_task
from lmkit.tasks.seq2seq import Seq2seq


@register_task("translation")
class Translation(Seq2seq):
    metrics = ("bleu",)

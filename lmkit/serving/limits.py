"""What a server refuses, and the limits that it is given."""

from dataclasses import dataclass

from lmkit.errors import LmkitError
from lmkit.generation.config import MAX_BEAM
from lmkit.options import option


@dataclass(frozen=True)
class Limits:
    """Limits"""

    max_body_bytes: int = option(8 << 20, "Largest body of a request.", minimum=1)
    max_inputs: int = option(2048, "Most prompts, texts or documents in a request.", minimum=1)
    max_request_tokens: int = option(300_000, "Most input tokens in a request.", minimum=1)
    max_beam: int = option(
        16, "Widest beam, and most outputs for a prompt.", minimum=1, maximum=MAX_BEAM
    )
    max_len: int = option(1024, "Most tokens in an output.", minimum=1)
    max_values: int = option(
        1 << 24,
        "Most numbers that the model may give for a request, as features or as log-probabilities.",
        minimum=1,
    )
    max_queue: int = option(256, "Most requests in flight, waiting or running.", minimum=1)
    max_shutdown_seconds: int = option(600, "Longest wait for them after SIGTERM.", minimum=0)

    def require_text_within(self, characters: int) -> None:
        """A text that is used many times costs more than the body shows."""
        require_within(characters, self.max_body_bytes, None, "characters, counting each use")


class Refusal(LmkitError):
    """An HTTP error. `field` is the part of the request at fault; clients go by `code`."""

    def __init__(
        self, message: str, field: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.field, self.status, self.code = field, status, code


def require_within(amount: int, limit: int, field: str | None, unit: str) -> None:
    if amount > limit:
        problem = (
            f"{field or 'the request'} has {amount:,} {unit}; this server's limit is {limit:,}"
        )
        raise Refusal(problem, field, code="limit_exceeded")

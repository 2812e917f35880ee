"""Options of `serve`."""

import dataclasses

from plywise.core.options import Options, option

TOKEN_VARIABLE = "PLYWISE_TOKEN"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServeOptions(Options):
    host: str = option(
        "127.0.0.1", "the IP address to listen on; a non-loopback address requires a token"
    )
    port: int = option(8000, "the port to listen on; 0 selects a free port", low=0, high=65_535)
    token_file: str | None = option(
        None, f"a file with the token that clients must send; unset, ${TOKEN_VARIABLE} if it is set"
    )
    latest: bool = option(False, "serve the latest policy, not the best")
    deterministic: bool = option(True, "return greedy actions; if off, sample as in training")
    seed: int | None = option(
        None, "the seed of sampled actions; unset, a different one at each start", low=0
    )
    reload_every: float = option(
        1.0, "seconds between checks for a newer policy; 0 disables reloading", low=0, high=86_400
    )
    max_batch: int = option(64, "maximum number of requests per batch", low=1, high=4096)
    max_bytes: int | None = option(
        None, "maximum request size in bytes; unset, 65,536 plus 64 per value in a request", low=1
    )

"""Creates the environments in Jumanji's registry, without any download."""

import huggingface_hub
import jumanji
from jumanji.environments.routing.sokoban import generator as sokoban_generator

from plywise.core.errors import UsageError
from plywise.envs.adapters.jax_common import override_attributes

registered_envs = sorted(jumanji.registered_environments())


def _find_cached_file(repo_id: str, filename: str) -> str:
    """Replaces `hf_hub_download`, which contacts the hub even if the file is in the cache."""
    path = huggingface_hub.try_to_load_from_cache(repo_id, filename)
    if not isinstance(path, str):
        raise UsageError(
            f"Jumanji's Sokoban requires its levels, {filename}, and plywise downloads nothing. To "
            f"fetch them from huggingface.co, run: hf download {repo_id} {filename}"
        )
    return path


def make_jumanji(name: str, /, **kwargs: object) -> jumanji.Environment:
    """Returns the environment `name`. `kwargs` go to its constructor."""
    with override_attributes(sokoban_generator, hf_hub_download=_find_cached_file):
        return jumanji.make(name, **kwargs)

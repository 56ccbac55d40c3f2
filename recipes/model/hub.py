"""A model's files, on the hub or in a folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from recipes.config import ModelConfig
from recipes.errors import RecipeError, explained

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_WAY_OUT = (
    "Check the name and the network, run `hf auth login` for a gated model, give a folder, "
    "or use model=tiny, which needs no network."
)


@contextmanager
def fetching(config: ModelConfig) -> Iterator[None]:
    """Whatever goes wrong inside is reported as a fault of `model.name`."""
    name = str(config.name)
    folder = Path(name)
    if not folder.is_dir() and (folder.is_absolute() or name.startswith(".") or name.count("/") > 1):
        raise RecipeError(f"model.name is {name!r}, and there is no such folder. Check the path.")
    if folder.is_dir() and not (folder / "config.json").is_file():
        adapter = (folder / "adapter_config.json").is_file()
        way_out = "It holds adapters: use a merged model" if adapter else "Name a model's own folder"
        raise RecipeError(f"model.name is {name!r}, a folder with no config.json. {way_out}.")
    way_out = "Check the folder's files, model.config and model.attention." if folder.is_dir() else _WAY_OUT
    at_revision = "" if config.revision is None else f" at model.revision {config.revision!r}"
    problem = f"model.name is {name!r}, which cannot be loaded{at_revision}"
    with explained(problem, way_out, Exception), asking_for_trust(config):
        yield


@contextmanager
def asking_for_trust(config: ModelConfig) -> Iterator[None]:
    """transformers' refusal names its own argument, and not our key."""
    try:
        yield
    except ValueError as error:
        if config.trust_remote_code or "trust_remote_code=True" not in str(error):
            raise
        raise RecipeError(
            f"model.name is {config.name!r}, which needs Python code of its own. If you have read that code and "
            "trust it, set model.trust_remote_code=true."
        ) from error


def require_reachable(name: str, revision: str | None = None, file: str = "config.json") -> None:
    """Ask once. Left to itself, transformers retries for a minute before it gives up on a model it lacks."""
    import huggingface_hub as hub

    if not Path(name).is_dir() and hub.try_to_load_from_cache(name, file, revision=revision) is None:
        with suppress(hub.errors.HfHubHTTPError):  # the hub answered, and transformers explains its answers
            hub.get_hf_file_metadata(hub.hf_hub_url(name, file, revision=revision), timeout=30)


def processor_files(config: ModelConfig, *, download: bool) -> list[Path]:
    """The files with which a multimodal model prepares images, video or audio."""
    from transformers.utils.hub import cached_file

    if config.name is None:
        return []
    options = {
        "revision": config.revision,
        "local_files_only": not download,
        "_raise_exceptions_for_missing_entries": False,
        "_raise_exceptions_for_connection_errors": False,
    }
    found = [cached_file(config.name, file, **options) for file in _PROCESSOR_FILES]
    return [Path(file) for file in found if file]


def weight_folder(config: ModelConfig) -> Path | None:
    """Download the model's safetensors files, without reading them. `None` if it has another format."""
    from transformers.utils.hub import cached_file, get_checkpoint_shard_files

    options = {"revision": config.revision, "_raise_exceptions_for_missing_entries": False}
    if file := cached_file(config.name, "model.safetensors", **options):
        return Path(file).parent
    if index := cached_file(config.name, "model.safetensors.index.json", **options):
        get_checkpoint_shard_files(config.name, index, revision=config.revision)
        return Path(index).parent
    return None

"""What a model on vLLM can do: from its files before it loads, and from its server's routes."""

import contextlib

import httpx2

from beam_vllm._core import EngineError, model_file, model_folder, server_flag, set_to
from beam_vllm._server import Address
from beam_vllm.engines import Settings

_WORDS = {"generate": "write text", "embed": "embed", "rerank": "rerank"}
_TASKS = {"generate": "chat", "embed": "embeddings", "rerank": "rerank"}
_ROUTES = {"generate": "/v1/completions", "embed": "/v1/embeddings", "rerank": "/v1/score"}
# With one of these, the files do not say what vLLM makes of the model.
_OVERRIDES = ("config", "convert", "hf-config-path", "hf-overrides", "pooler-config", "runner")


def check_files(settings: Settings) -> None:
    """Refuses only what is sure to fail, and only if the files are on this machine."""
    if any(name.startswith(_OVERRIDES) for name in settings.flags):
        return
    with contextlib.suppress(OSError, LookupError, TypeError):
        model = (settings.model, settings.flags.get("revision"))
        config = model_file(*model, "config.json")
        architecture = config["architectures"][0]
        if architecture.endswith("ForSequenceClassification"):
            labels = len(config.get("id2label", ())) or config.get("num_labels")
            _check(settings, ["rerank"] if labels == 1 else [])
        elif (model_folder(*model) / "1_Pooling").is_dir():
            _check(settings, ["embed"])
        elif architecture.endswith(("ForCausalLM", "LMHeadModel")):
            _check(settings, ["generate", "embed"])


def check_routes(settings: Settings, address: Address) -> None:
    """vLLM has only the routes that its model can serve, and answers 405 to a GET of those."""
    with contextlib.suppress(httpx2.TransportError), address.http(timeout=30) as http:
        able = [
            purpose
            for purpose, path in _ROUTES.items()
            if http.get(address.origin + path).status_code != 404
        ]
        if able:  # An embedding model can score too, but only by the likeness of two vectors.
            _check(settings, [one for one in able if one != "rerank" or "embed" not in able])


def _check(settings: Settings, able: list[str]) -> None:
    if settings.purpose in able:
        return
    advice = "Choose another model."
    if able:
        task = set_to("task", _TASKS[able[0]])
        advice = f"It can {_WORDS[able[0]]}: use {task}, or choose another model."
    if settings.purpose == "rerank" and "generate" in able:
        advice += f" A reranker that is built on a chat model needs {server_flag('hf-overrides')}."
    raise EngineError(f"{settings.model} cannot {_WORDS[settings.purpose]}. {advice}")

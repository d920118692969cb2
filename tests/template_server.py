"""A server with a real model's chat template, and a scripted model behind it."""

import importlib.util
import json
import math
import re
import zlib
from pathlib import Path

import jinja2.sandbox

from tests.http_server import Received, Reply, Server, answer, error

_TAG = re.compile(r"<[^<>\s\u200b]+>|\[/?[A-Z_]+\]")
_TOKEN = re.compile(rf"{_TAG.pattern}| ?\w+|\n+|.")
_MARK_FOR_TRAINING = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")


def _package(name):
    return Path(importlib.util.find_spec(name).submodule_search_locations[0])


def token_id(token):
    return zlib.crc32(token.encode())


def _refuse(message):
    raise ValueError(message)


def trl_templates():
    """Their names, but for the variants that only mark the answers for training."""
    paths = (_package("trl") / "chat_templates").glob("*.jinja")
    return sorted(path.stem for path in paths if not path.stem.endswith("_training"))


def _source(name):
    return (_package("trl") / "chat_templates" / f"{name}.jinja").read_text()


def from_trl(name):
    environment = jinja2.sandbox.SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **_: json.dumps(value, default=str)
    environment.globals.update(
        raise_exception=_refuse, strftime_now=str, bos_token="<s>", eos_token="</s>"
    )
    return environment.from_string(_MARK_FOR_TRAINING.sub("", _source(name))).render


def from_mistral_common():
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.protocol.instruct.validator import ValidationMode
    from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    path = _package("mistral_common") / "data" / "mistral_instruct_tokenizer_241114.model.v7"
    tokenizer = MistralTokenizer.from_file(str(path), ValidationMode.test)

    def render(messages, **_):
        tokens = tokenizer.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
        text = tokenizer.decode(tokens, SpecialTokenPolicy.KEEP)
        return text.replace("]▁", "]").replace("▁", " ").replace("<0x0A>", "\n")

    return render


class TemplateServer(Server):
    """Speaks vLLM's dialect.

    Attributes:
        write: From a rendered prompt to a text and its finish reason.
        weigh: From a rendered prompt to each next token's probability.
        asked: The rendered prompt and the body of each request for text.
        paths: Those of the requests so far.
        has_parser: Whether it sets thinking apart, as with a reasoning parser.
        special: Its special tokens, which are the tags in its template.
    """

    def __init__(self, name):
        super().__init__()
        self._is_mistral = name == "mistral-common"
        self._render = from_mistral_common() if self._is_mistral else from_trl(name)
        source = "" if self._is_mistral else _source(name)
        self.special = set(_TAG.findall(source)) - {"<think>", "</think>"}
        self.has_parser, self.owner, self.version = False, "vllm", "0.36.0"
        self._ids, self.paths, self.asked, self.block_size = {}, [], [], 16
        self.write, self.weigh = lambda _: ("Yes", "stop"), lambda _: {}
        self.RequestHandlerClass = type("Handler", (_AnyPath, self.RequestHandlerClass), {})

    def reply_to(self, request):
        body = request.body
        self.paths.append(request.path)
        if reply := self.intercept(request):
            return reply
        if self._is_mistral and "chat_template_kwargs" in body and request.path != "/tokenize":
            return error(400, "chat_template is not supported for Mistral tokenizers.")
        try:
            prompt = self._prompt(body)
        except Exception as refusal:
            return error(400, str(refusal))
        ids = [self._ids.setdefault(token, token_id(token)) for token in _TOKEN.findall(prompt)]
        if "tokenize" in request.path:
            known = self.special | {"<think>", "</think>"}
            texts = [token if token in known else "?" for token in _TOKEN.findall(prompt)]
            return Reply(body={"tokens": ids, "prompt": prompt, "token_strs": texts})
        if "logprob_token_ids" not in body:
            return self._written(request, prompt, ids)
        weights = {token_id(token): weight for token, weight in self.weigh(prompt).items()}
        found = {f"token_id:{n}": math.log(weights.get(n, 1e-9)) for n in body["logprob_token_ids"]}
        tops = [{"token": token, "logprob": logprob} for token, logprob in found.items()]
        logprobs = {"top_logprobs": [found], "content": [{"top_logprobs": tops}]}
        return Reply(body={"choices": [{"logprobs": logprobs}], "prompt_token_ids": ids})

    def _written(self, request, prompt, prompt_ids):
        body = request.body
        if not (request.is_probe or "17 times 23" in prompt):  # That one looks for a parser.
            self.asked.append((prompt, body))
        if len(body.get("stop", ())) > 4:
            return error(400, "List should have at most 4 items")
        text, reason = self.write(prompt)
        for stop in body.get("stop", ()):
            if stop in text:
                text, reason = text[: text.index(stop) + len(stop)], "stop"
        tokens = _TOKEN.findall(text)
        if body.get("skip_special_tokens", True):
            text = "".join(token for token in tokens if token not in self.special)
        reply = answer(request, text, finish_reason=reason)
        if self.has_parser and "messages" in body and "</think>" in text:
            thought, _, said = text.removeprefix("<think>").partition("</think>")
            reply.body["choices"][0]["message"].update(reasoning=thought, content=said)
        if body.get("return_token_ids"):
            reply.body["prompt_token_ids"] = prompt_ids
            ids = [self._ids.setdefault(token, token_id(token)) for token in tokens]
            reply.body["choices"][0]["token_ids"] = ids
        if body.get("logprobs", False) is not False:
            scored = {"tokens": tokens, "token_logprobs": [math.log(0.9)] * len(tokens)}
            reply.body["choices"][0]["logprobs"] = scored
        return reply

    def _prompt(self, body):
        if body.get("continue_final_message"):
            *turns, begun = body["messages"]
            last = begun | {"content": begun["content"] + "END_OF_TEXT"}
            whole = body | {"messages": [*turns, last], "continue_final_message": False}
            return self._prompt(whole).partition("END_OF_TEXT")[0]
        if "messages" in body:
            effort = body.keys() & {"reasoning_effort"}
            return self._render(
                messages=body["messages"],
                add_generation_prompt=body.get("add_generation_prompt", True),
                **body.get("chat_template_kwargs", {}) | {name: body[name] for name in effort},
            )
        given = body.get("tokens", body.get("prompt"))
        tokens = {number: token for token, number in list(self._ids.items())}
        return given if isinstance(given, str) else "".join(map(tokens.get, given))


class _AnyPath:
    def do_GET(self):
        if self.path == "/v1/models":
            return self._send(Reply(body={"data": [{"id": "m", "owned_by": self.server.owner}]}))
        if self.path == "/version":
            return self._send(Reply(body={"version": self.server.version}))
        labels = f'block_size="{self.server.block_size}",mamba_block_size="None"'
        self._send(Reply(body=f"vllm:cache_config_info{{{labels}}} 1.0\n"))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._send(self.server.reply_to(Received(self.path, self.headers, body)))

"""A request becomes an HTTP body, and a reply becomes a result."""

from beam_vllm._tasks import control_tokens
from beam_vllm._tasks.constraints import (
    AnyOf,
    Constraint,
    misfit,
    read_choices,
    resolve,
    written_schema,
)
from beam_vllm._tasks.forms import joined
from beam_vllm._tasks.grammars.spelling import as_the_model_writes
from beam_vllm._tasks.model import (
    LoadedModel,
    ModelLike,
    ModelSpec,
    make_model,
    model_named,
    model_of,
    open_client,
)
from beam_vllm._tasks.params import positive_int, seconds
from beam_vllm._tasks.prompts import image_format
from beam_vllm._tasks.rerank import Relevance
from beam_vllm._tasks.results import Classification, Selection, split_reasoning
from beam_vllm._tasks.sender import Sender
from beam_vllm._tasks.session import Outcome, Session
from beam_vllm._tasks.task import (
    Answer,
    Length,
    PreparedRequest,
    TableOptions,
    Task,
    digest,
    encode,
)
from beam_vllm._tasks.text import LOOPS

"""The window of open requests, retries, and whose fault a failed request is."""

from beam_vllm._client.call import Call, Caller, Options
from beam_vllm._client.client import UNTIL_EXIT, Client, Hold, client_for, shut_down
from beam_vllm._client.dispatcher import Limits
from beam_vllm._client.replies import decode

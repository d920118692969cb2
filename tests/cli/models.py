"""A scripted model for the tests of repairs and corrections."""

import math

from tests.http_server import answer, error


def last_word(request):
    """The model "m" fails the hard row, and is unsure of some. Any other is sure of all."""
    is_small = request.body["model"] == "m"
    if "hard" in request.prompt and is_small:
        return error(400)
    word = request.prompt.split()[-1].strip("'}]")
    share = 0.25 if "unsure" in request.prompt and is_small else 0.75
    scored = {"content": [{"token": word, "logprob": math.log(share)}]}
    return answer(request, word, logprobs=scored if request.body.get("logprobs") else None)

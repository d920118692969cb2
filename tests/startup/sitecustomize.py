"""Runs first in every Python process of the tests."""

import os
import sys

# Beam does without this module, which costs each process three seconds by importing torch.
sys.modules["apache_beam.ml.inference.model_manager"] = None

# The fake server opens no TLS connection, and reading certificates is a quarter of its start.
if "beam_vllm.testing._server" in sys.orig_argv:
    os.environ["SSL_CERT_FILE"] = os.devnull

# A local runner's workers load no plug-ins, so they would not know the bucket:// scheme.
if "apache_beam.runners.worker.sdk_worker_main" in sys.orig_argv:
    import tests.bucket  # noqa: F401

"""`python -m beam_vllm` is the same as `beam-vllm`."""

import sys

from beam_vllm._cli.main import main

if __name__ == "__main__":
    sys.exit(main())

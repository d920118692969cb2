"""A parser of flags, which the command shares with the reading of Beam's own flags."""

import argparse
from typing import NoReturn

from beam_vllm._core import ConfigError


class Parser(argparse.ArgumentParser):
    """Raises a mistake as a ConfigError, so that it is reported like any other."""

    def error(self, message: str) -> NoReturn:
        message = message.removeprefix("argument ")
        raise ConfigError(message if message.endswith((".", "?")) else message + ".")

    @property
    def flag_names(self) -> list[str]:
        return [name for action in self._actions for name in action.option_strings]

    def is_switch(self, flag: str) -> bool:
        """Whether this flag is known, and takes no value."""
        return any(flag in one.option_strings and one.nargs == 0 for one in self._actions)

"""Makes the command's large imports quicker."""

import contextlib
import gc
import sys
from collections.abc import Iterator

# Beam imports these where it finds them, which is slow, for features that we do not use.
_UNUSED_BY_US = ("torch", "pandas", "bson")


@contextlib.contextmanager
def quick_imports() -> Iterator[None]:
    hidden = [name for name in _UNUSED_BY_US if name not in sys.modules]
    is_first_import = "apache_beam" not in sys.modules
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()  # Imported modules are never garbage, and going through them takes seconds.
    try:
        yield
    finally:
        if is_first_import:
            gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]

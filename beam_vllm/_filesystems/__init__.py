"""Files on this machine and on Beam's filesystems. Beam is imported when a URL first needs it."""

from beam_vllm._filesystems.files import (
    FILES,
    create_plain,
    delete,
    exists,
    is_local,
    list_parts,
    match,
    open_plain,
    use_default_options,
)

__all__ = [
    "FILES",
    "create_plain",
    "delete",
    "exists",
    "is_local",
    "list_parts",
    "match",
    "open_plain",
    "use_default_options",
]

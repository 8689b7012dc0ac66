"""The names by which models that were pickled with earlier releases refer to our code."""

import sys
from typing import Any

from .fusion import new_fused
from .language.inkling import send_documents_with_mask  # noqa: F401
from .language.packing import keep_apart
from .language.stack import named_arguments

_new_fused = new_fused


def _add_documents(model: Any, positional: Any, keywords: Any, *, names: Any, **_: Any) -> Any:
    """The hook by which those models keep documents apart, until they are patched again."""
    arguments, finish = keep_apart(model, named_arguments(names, positional, keywords))
    if finish is not None:
        raise RuntimeError("causal_conv: call patch(model) again, to keep these documents apart")
    return None if arguments is None else ((), arguments)


# Each of the former modules now leads here.
for _former in ("inkling", "lfm2", "mixer", "packing"):
    sys.modules[f"{__package__}.{_former}"] = sys.modules[__name__]

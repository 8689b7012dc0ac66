"""The names by which models that were pickled with earlier releases refer to our code."""

import sys

from .fusion import new_fused
from .language.inkling import send_documents_with_mask  # noqa: F401
from .language.packing import _add_documents  # noqa: F401

_new_fused = new_fused

for _former in ("inkling", "lfm2", "mixer", "packing"):
    sys.modules[f"{__package__}.{_former}"] = sys.modules[__name__]

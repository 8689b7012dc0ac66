"""Makes `import causal_conv1d` find compat/, or nothing, whatever is installed."""

import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

COMPAT = Path(__file__).parents[2] / "compat"
TOP_LEVEL = ("causal_conv1d", "causal_conv1d_cuda")


def _take_out_modules():
    names = [name for name in sys.modules if name.partition(".")[0] in TOP_LEVEL]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def importable(with_compat):
    before = _take_out_modules()
    try:
        with pytest.MonkeyPatch.context() as patch:
            if with_compat:
                patch.syspath_prepend(COMPAT)
            else:
                sys.modules.update(dict.fromkeys(TOP_LEVEL))
            yield
    finally:
        _take_out_modules()
        sys.modules.update(before)

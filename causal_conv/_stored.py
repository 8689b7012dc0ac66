"""Keeps the names that earlier releases wrote into pickles and exported programs.

A pickle names a function by the module that held it then.
"""

import sys

from . import _causal, _light
from ._causal import functions as causal_functions
from ._general import functions as general_functions
from ._general.modules import pinned_conv
from ._light import functions as light_functions
from ._light import stored as light_ops  # noqa: F401
from ._patch import stored as patched_models  # noqa: F401

# General convolution was the one module `_conv`.
sys.modules[f"{__package__}._conv"] = general_functions
vars(general_functions)["pinned_conv"] = pinned_conv

# These two packages were modules, which held their functions themselves.
vars(_causal)["__getattr__"] = causal_functions.__getattribute__
vars(_light)["__getattr__"] = light_functions.__getattribute__

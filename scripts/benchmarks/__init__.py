"""The benchmark's suites, a file each."""

from . import (
    cliffs,
    cpu,
    decode,
    delta,
    families,
    gated,
    general,
    neighbours,
    serving,
    short,
    stack_layers,
    updates,
    wide,
)
from .harness import Suite

SUITES: dict[str, Suite] = {
    "short": short.SUITE,
    "neighbours": neighbours.VARIATIONS,
    "sweep": neighbours.SWEEP,
    "decode": decode.SUITE,
    "serving": serving.SUITE,
    "updates": updates.SUITE,
    "delta": delta.SUITE,
    "gated": gated.SUITE,
    "cpu": cpu.PREFILL,
    "cpu_decode": cpu.DECODE,
    "cpu_family": cpu.FAMILY,
    "general": general.FORWARD,
    "general_backward": general.BACKWARD,
    "general_unusual": general.UNUSUAL_KINDS,
    "general_lengths": general.LENGTHS,
    "general_modules": general.MODULE_CALLS,
    "stack_layers": stack_layers.SUITE,
    "wide": wide.SUITE,
    "wide_options": wide.OPTIONS,
    "light": wide.LIGHT,
    "cliffs": cliffs.SUITE,
    "families": families.SUITE,
}

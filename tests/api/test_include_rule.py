"""scripts/check_includes.py passes what the layers allow, and names each other include."""

import pytest
from check_includes import violations

pytestmark = pytest.mark.not_emulated


def check(csrc, source, header):
    for name in (source, "gpu/short/filter.cuh"):
        (csrc / name).parent.mkdir(parents=True, exist_ok=True)
        (csrc / name).touch()
    (csrc / source).write_text(f"#include <vector>\n#include {header}\n")
    return list(violations(csrc))


@pytest.mark.parametrize(
    ("source", "header"),
    [
        ("core/a.h", '"core/b.h"'),
        ("cpu/simd/a.h", '"cpu/plan.h"'),
        ("ops/a.cpp", "<torch/csrc/stable/ops.h>"),
        ("gpu/device/a.cuh", '"emulator/runtime.h"'),
        ("gpu/short/a.cu", '"filter.cuh"'),
        ("gpu/new_family/a.cu", '"gpu/device/pack.cuh"'),
        ("gpu/chooser.cu", '"gpu/short/family.cuh"'),
    ],
)
def test_allowed(tmp_path, source, header):
    assert check(tmp_path, source, header) == []


@pytest.mark.parametrize(
    ("source", "header"),
    [
        ("core/a.h", '"gpu/device/math.cuh"'),
        ("core/a.h", "<c10/util/Half.h>"),
        ("cpu/a.cpp", "<ATen/Parallel.h>"),
        ("ops/a.cpp", '"cpu/plan.h"'),
        ("module.cpp", "<torch/extension.h>"),
        ("gpu/device/a.cuh", '"gpu/short/filter.cuh"'),
        ("gpu/wide/a.cu", '"gpu/short/family.cuh"'),
        ("gpu/wide/a.cu", '"../short/filter.cuh"'),
        ("gpu/wide/a.cu", "<gpu/short/filter.cuh>"),
        ("gpu/chooser.cu", '"gpu/short/filter.cuh"'),
        ("new_layer/a.h", '"core/b.h"'),
    ],
)
def test_refused(tmp_path, source, header):
    (message,) = check(tmp_path, source, header)
    assert message.startswith(f"{tmp_path / source}:2: includes ")


def test_a_folder_without_sources_fails(tmp_path):
    assert list(violations(tmp_path)) == [f"{tmp_path} has no C++ files"]

"""Names the compiled module. builder/ decides what goes into it, and CMakeLists.txt builds it."""

from setuptools import Extension, setup

from builder.extension import CMakeBuild
from builder.machine import HAS_STABLE_ABI

setup(
    ext_modules=[Extension("causal_conv._C", sources=[], py_limited_api=HAS_STABLE_ABI)],
    cmdclass={"build_ext": CMakeBuild},
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if HAS_STABLE_ABI else {},
)

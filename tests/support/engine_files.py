"""Imports the few files of an engine that the plugin meets, from its unpacked wheel.

All else of the engine, and Triton, is hollow. So no dependency of theirs is needed.
"""

import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec

VLLM_OPS = "vllm.model_executor.layers.mamba.ops.causal_conv1d"
VLLM_LAYER = "vllm.model_executor.layers.mamba.short_conv"
VLLM_REGISTRY = "vllm.model_executor.custom_op"
SGLANG_OPS = "sglang.kernels.ops.mamba.causal_conv1d_triton"
SGLANG_ENTRY = "sglang.srt.layers.attention.mamba.causal_conv1d"

REAL = {
    *(VLLM_OPS, VLLM_LAYER, VLLM_REGISTRY, "vllm.plugins", "vllm.envs", "vllm.logger"),
    *(f"vllm.logging_utils{name}" for name in ("", ".formatter")),
    *(f"vllm.v1.attention.backends.{name}" for name in ("utils", "mamba_attn", "short_conv_attn")),
    *(SGLANG_OPS, SGLANG_ENTRY, "sglang.srt.environ"),
    *(f"sglang.srt.plugins{name}" for name in ("", ".hook_registry")),
}
_PACKAGES = ("vllm", "sglang", "triton")


class Hollow:
    """Serves as any value, decorator, annotation or base class. It is false."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *arguments, **keywords):
        return arguments[0] if arguments and callable(arguments[0]) else self

    def __mro_entries__(self, bases):
        return (type("Base", (), {"__class_getitem__": classmethod(lambda cls, _: cls)}),)

    def __bool__(self):
        return False

    def __iter__(self):
        return iter(())

    def __getitem__(self, _):
        return self

    __or__ = __ror__ = __getitem__


class _Importer:
    def __init__(self, folder, edits):
        self.folder, self.edits = folder, edits

    def find_spec(self, name, path, target=None):
        is_ours = name.partition(".")[0] in _PACKAGES
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        if module.__name__ not in REAL:
            module.__getattr__ = Hollow().__getattr__
            return
        path = self.folder / module.__name__.replace(".", "/")
        path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        source = path.read_text()
        for name, edit in self.edits:
            if name == module.__name__:
                source = edit(source)
        exec(compile(source, path, "exec"), vars(module))


@contextmanager
def engine_in(folder, *edits):
    """An edit is a module's name, and a function that changes its source as a release might."""

    def unload():
        names = [name for name in sys.modules if name.partition(".")[0] in _PACKAGES]
        return {name: sys.modules.pop(name) for name in names}

    importer, before = _Importer(folder, edits), unload()
    sys.meta_path.insert(0, importer)
    try:
        yield
    finally:
        sys.meta_path.remove(importer)
        unload()
        sys.modules.update(before)

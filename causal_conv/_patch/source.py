"""What the source of a module's class says about it."""

import ast
import functools
import hashlib
import inspect
import re
import textwrap
from typing import Any

# These do not change what a function computes, or differ between releases of Python.
_IGNORED_FIELDS = {"annotation", "returns", "decorator_list", "type_comment", "type_params", "kind"}


def fingerprint(layer: type, methods: tuple[str, ...]) -> str:
    """A digest of these methods of a class, apart from layout, comments and annotations."""
    trees = [_tree(getattr(_undecorated(vars(layer).get(m)), "__code__", None)) for m in methods]
    return hashlib.sha256(repr(_as_lists(trees)).encode()).hexdigest()[:10]


def mentions(method: Any, name: str) -> bool:
    """Whether the code of a method uses a variable or an attribute of this name."""
    nodes = ast.walk(_tree(getattr(inspect.unwrap(method), "__code__", None)))
    return any(name in (getattr(node, "id", None), getattr(node, "attr", None)) for node in nodes)


@functools.lru_cache(maxsize=1024)
def bypassed_children(layer: type) -> set[str]:
    """The children that a class hands to a convolution function in parts, and never calls."""
    classes = [kind for kind in layer.__mro__ if not kind.__module__.startswith("torch.")]
    nodes = [node for kind in classes for node in ast.walk(_tree(kind))]
    calls = {node: ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    if not any(re.search(r"conv[123]d", function) for function in calls.values()):
        return set()
    attributes = [n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Load)]
    only_read = {node.value for node in attributes if not node.attr.endswith("forward")}
    for call, function in calls.items():
        if function == "causal_conv1d_forward":  # transformers' own, which takes the whole module
            only_read.update(call.args[:1])
    uses = [node for node in attributes if getattr(node.value, "id", None) == "self"]
    return {use.attr for use in uses} - {use.attr for use in uses if use not in only_read}


@functools.lru_cache(maxsize=1024)
def ends_in(layer: type, base: type, target: str) -> bool:
    """Whether the `forward` of a subclass of `base` leads to `base`'s method `target`.

    `base`'s own `forward` is taken to do so. Only calls on `self` and `super()` are followed.
    """
    classes, seen, pending = layer.__mro__, set(), [(0, "forward")]
    while pending:
        start, name = pending.pop()
        at = next((i for i in range(start, len(classes)) if name in vars(classes[i])), None)
        if at is None or (at, name) in seen:
            continue
        seen.add((at, name))
        if classes[at] is base:
            if name == target:
                return True
            pending.append((0, target))
            continue
        code = getattr(inspect.unwrap(vars(classes[at])[name]), "__code__", None)
        for node in ast.walk(_tree(code)):
            if isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
                owner, first = ast.unparse(method.value), [*map(ast.unparse, node.args[:1])]
                # `Base.forward(self, x)` goes on to `self`'s target; `Base.target` would not.
                is_explicit = first == ["self"] and method.attr == "forward"
                if owner == "self":
                    pending.append((0, method.attr))
                elif owner.startswith("super(") or is_explicit:
                    pending.append((at + 1, method.attr))
    return False


def _undecorated(function: Any) -> Any:
    """Looks through the decorators that transformers applies. Anyone else's may change a result."""

    def is_foreign(wrapper: Any) -> bool:
        module = getattr(wrapper, "__globals__", {}).get("__name__", "")
        return not module.startswith(("transformers.", "kernels."))

    return inspect.unwrap(function, stop=is_foreign)


@functools.lru_cache(maxsize=1024)
def _tree(code_or_class: Any) -> ast.AST:
    """Empty where there is no source, as for a class that was made at run time."""
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(code_or_class)))
    except (OSError, TypeError, SyntaxError):
        return ast.parse("")


def _as_lists(node: Any) -> Any:
    if isinstance(node, list):
        return [_as_lists(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = [value for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS]
    return [type(node).__name__, *map(_as_lists, fields)]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)

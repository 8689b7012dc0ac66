"""setuptools' build backend, which asks for torch and nvcc only where the machine lacks them."""

from typing import Any

from setuptools.build_meta import *  # noqa: F403

from .plan import make_plan


def _requirements(editable: bool) -> list[str]:
    return [missing.requirement for missing in make_plan(editable).missing]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return _requirements(editable=False)


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return _requirements(editable=True)

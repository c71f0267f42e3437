"""Aperture in pretrained video language models: `apply_aperture` and `count_aliased_pairs`.

`wrapper` hooks a model of one of the `families`, and `nyquist` reads only its config. For evaluators such as
`fidelity`, `subject` answers prompts about clips, which the `processors` prepare and `feature_cache` keeps.
`options` holds their shared flags.

The two functions are imported on first use, since a module that defines settings must not bring torch.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trapezia.eval.video.nyquist import count_aliased_pairs
    from trapezia.eval.video.wrapper import apply_aperture

__all__ = ["apply_aperture", "count_aliased_pairs"]


def __getattr__(name: str) -> Any:
    from importlib import import_module

    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "wrapper" if name == "apply_aperture" else "nyquist"
    return getattr(import_module(f"{__name__}.{module}"), name)

"""Reads the arguments that say which model or engine is meant."""

import json
import os
from typing import TYPE_CHECKING, Any

from mmlab.core.errors import MmlabError, clip

if TYPE_CHECKING:
    from mmlab.generate.engines.base import Engine


def require_engine(engine: Any) -> "Engine":
    """Return the engine, or say how to make one."""
    from mmlab.generate.engines.base import Engine  # a cold `diagnose` should not import it

    if not isinstance(engine, Engine):
        what = clip(engine) if isinstance(engine, str) else f"A {type(engine).__name__}"
        raise MmlabError(
            f"{what} is not an engine. Make one with mmlab.load(name), "
            "mmlab.load(model, processor) or mmlab.connect(url)."
        )
    return engine


def model_name(model: Any) -> Any:
    """Return a name or a path as it is, and for a processor or an engine, a name that finds it."""
    if model is None or isinstance(model, (str, os.PathLike)):
        return model
    from mmlab.generate.engines.base import Engine
    from mmlab.models.in_kernel import name_for

    if not isinstance(model, Engine):
        return name_for(model)
    if not hasattr(model, "processor"):
        return model.deployment.model
    local: Any = model
    return name_for(local.processor, json.loads(local.model.config.to_json_string(False)))

"""Reads the argument that says which model is meant."""

import json
import os
from typing import Any


def model_name(model: Any) -> Any:
    """Return a name or a path as it is, and for a processor or an engine, a name that finds it."""
    if model is None or isinstance(model, (str, os.PathLike)):
        return model
    from mmlab.generate.engines.base import Engine  # a cold `diagnose` should not import it
    from mmlab.models.in_kernel import name_for

    if not isinstance(model, Engine):
        return name_for(model)
    if not hasattr(model, "processor"):
        return model.deployment.model
    local: Any = model
    return name_for(local.processor, json.loads(local.model.config.to_json_string(False)))

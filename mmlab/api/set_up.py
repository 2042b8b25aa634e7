"""Prepares a notebook's runtime for running models."""

import os
import sys
from contextlib import suppress
from importlib.util import find_spec

from mmlab.core import packages
from mmlab.models.registry import full_name

_TOKENS_URL = "https://huggingface.co/settings/tokens"
_secrets_used: set[int] = set()  # the hashes of the tokens that came from Colab's secret


def _install_for_models() -> None:
    """Install the "transformers" extra around the torch that is there, if one is."""
    if not find_spec("torch"):
        return
    wanted = packages.missing("transformers")
    if not packages.installed_version("torchvision"):
        wanted.pop("torchvision")  # a build from another index than torch's breaks transformers
    if "bitsandbytes" in wanted:
        import torch

        if not torch.cuda.is_available():
            del wanted["bitsandbytes"]
    try:
        packages.install(wanted)
    except packages.InstallError as error:
        print(error)  # the cells that need none of them still run


def _read_colab_secret() -> None:
    """Hand the secret HF_TOKEN to huggingface_hub, which asks for it only once in a kernel."""
    current = os.environ.get("HF_TOKEN")
    if "google.colab" not in sys.modules or (current and hash(current) not in _secrets_used):
        return
    with suppress(Exception):  # there is no secret, or this notebook may not read it
        from google.colab import userdata  # type: ignore[import-not-found]

        os.environ["HF_TOKEN"] = userdata.get("HF_TOKEN").strip()
        _secrets_used.add(hash(os.environ["HF_TOKEN"]))


def _access(model: str) -> str:
    """Ask the hub for a model's config. Return its answer as a word."""
    import huggingface_hub as hub
    from huggingface_hub.errors import GatedRepoError

    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(model, "config.json"), timeout=5)
    except Exception as error:  # each version of the client has its own errors for the network
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status == 404:
            return "not-found"
        if status not in (401, 403):
            return "unknown"
        if not hub.get_token():
            return "no-token"
        if status == 401:
            return "bad-token"
        return "not-accepted" if isinstance(error, GatedRepoError) else "narrow-token"
    return "granted"


def _advice(access: str, models: list[str]) -> str:
    names = " and ".join(models)
    pages = " and ".join(f"https://huggingface.co/{model}" for model in models)
    log_in = "log in with `hf auth login`"
    if "google.colab" in sys.modules:
        log_in = "add it as the secret HF_TOKEN (the key icon) with Notebook access on"
    token = f"create a read token at {_TOKENS_URL} and {log_in}. Then run this cell again."
    return {
        "granted": f"You have access to {names}.",
        "unknown": f"Access to {names} was not checked, because the hub did not answer.",
        "not-found": f"The hub has no model {names}. Check the name.",
        "no-token": f"No access to {names}. Accept the terms at {pages}, {token}",
        "bad-token": f"No access to {names}: the hub does not accept your token. Please {token}",
        "not-accepted": f"No access to {names} yet. Accept the terms at {pages} with your token's "
        "account, and run this cell again when the request is approved.",
        "narrow-token": f"No access to {names}. Accept the terms at {pages}, and allow your token "
        f"to read public gated repositories at {_TOKENS_URL}. Then run this cell again.",
    }[access]


def set_up(*models: str) -> None:
    """Install what this runtime lacks to run models, and say whether you have access to `models`.

    With a GPU, that includes bitsandbytes for 4-bit weights. torch is never installed or replaced.
    On Colab, each call reads the secret HF_TOKEN again, so adding it needs no restart.

    >>> mmlab.set_up("HuggingFaceTB/SmolLM2-135M-Instruct")
    You have access to HuggingFaceTB/SmolLM2-135M-Instruct.
    """
    names = [full_name(model) for model in models]
    _install_for_models()
    _read_colab_secret()
    by_access: dict[str, list[str]] = {}
    for name in names:
        if not os.path.isdir(name):
            by_access.setdefault(_access(name), []).append(name)
    for access, group in by_access.items():
        print(_advice(access, group))

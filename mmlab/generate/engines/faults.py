"""The faults that `with_fault` injects, and that `explain` looks for."""

from dataclasses import replace

from mmlab.core.errors import MmlabError, clip
from mmlab.core.facts import read_facts
from mmlab.core.messages import fixed, say
from mmlab.core.result import Basis
from mmlab.generate.engines.base import with_notes

FAULTS: dict[str, dict[str, str]] = read_facts("faults.toml")


def with_faults(basis: Basis, faults: tuple[str, ...]) -> Basis:
    """Return the basis with the faults named, also among the versions, which all figures show."""
    if unknown := [fault for fault in faults if fault not in FAULTS]:
        raise MmlabError(f"Unknown fault {clip(unknown[0])}. Choose from: {', '.join(FAULTS)}.")
    basis = with_notes(basis, *(fixed(FAULTS[fault]["injected"]) for fault in faults))
    names = (say("faults.name", name=fixed(fault)) for fault in faults)
    return replace(basis, versions=(*basis.versions, *names))

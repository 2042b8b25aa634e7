"""Print what changed in the newest recorded release, and where the calculation disagrees with it.

    python -m scripts.release_changes

It reads only the recordings. The exit status is 1 if there is a disagreement.
"""

import json
import sys
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import mmlab
from mmlab.analysis.matrix import open_records
from mmlab.core import known_errors
from mmlab.core.facts import read_facts
from mmlab.core.flags import long_flag, parsers
from mmlab.core.release_facts import fact, names_in
from mmlab.core.releases import NEWEST, RELEASES, Release, parse_version, transformers_rules
from mmlab.read.case import read_case
from mmlab.simulate.request.api import request_api
from mmlab.simulate.simulate import simulate
from scripts.record_commands import DEFAULTS, PLAIN_COMMAND, RANDOM, WRITTEN, mistake, read_rows
from tests.support import kv_cache

SITES = Path(__file__).parents[1] / "tests" / "error_sites"


def differences(title: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    """Yield a line each for the names that a table gained, lost and changed."""
    kinds = {
        "new": [name for name in after if name not in before],
        "gone": [name for name in before if name not in after],
        "changed": [
            f"{name} ({before[name]} → {value})" if isinstance(value, str | int | float) else name
            for name, value in after.items()
            if before.get(name, value) != value
        ],
    }
    yield from (f"{title}, {kind}: {', '.join(names)}" for kind, names in kinds.items() if names)


def source_facts(table: str, release: Release) -> dict[str, Any]:
    return {name: fact(table, name, release) for name in names_in(table, release)}


def changes() -> Iterator[str]:
    previous = RELEASES[-2]
    flags = ({long_flag(name): spec for name, spec in p.specs.items()} for p in parsers()[-2:])
    yield from differences("flags", *flags)
    for table, entries in request_api(NEWEST)._asdict().items():
        yield from differences(table, getattr(request_api(previous), table), entries)
    for table in read_facts("release_facts.json"):
        yield from differences(table, source_facts(table, previous), source_facts(table, NEWEST))
    (earlier, before), (_, after) = list(json.loads(DEFAULTS.read_text()).items())[-2:]
    kept = {name: value for name, value in after.items() if name in before}
    yield from differences(f"defaults since {earlier}", {name: before[name] for name in kept}, kept)


def wrong_defaults(release: str) -> Iterator[str]:
    """Yield the defaults that mmlab calculates otherwise than the release resolved them."""
    real = json.loads(DEFAULTS.read_text())[release]
    startup = simulate(read_case(serve=PLAIN_COMMAND, vllm=release, gpu="H100")).startup
    account = startup.memory.account
    calculated = {
        "cache.gpu_memory_utilization": account.utilization,
        "cache.block_size": account.kv_cache.block_size,
        "scheduler.max_num_batched_tokens": startup.limits.batch,
        "scheduler.max_num_seqs": account.setting.max_num_seqs,
        "model.max_model_len": startup.limits.max_model_len,
    }
    for name, value in calculated.items():
        if real.get(name) != value:
            yield f"default of {name}: {real.get(name)}, calculated {value}"


def unsorted_sites() -> Iterator[str]:
    groups = tomllib.loads((SITES / "set_aside.toml").read_text())["group"]
    set_aside = {message for group in groups for message in group["messages"]}
    for site in read_rows(SITES / "sites.jsonl"):
        message = site["message"]
        is_known = any(known_errors.recognise(message.replace("{}", "7")))
        if not is_known and message[:70] not in set_aside:
            yield f"error that is not in the catalogue, from {site['places'][0]}: {message}"


def wrong_commands() -> Iterator[str]:
    written = [
        row | {"vllm": NEWEST.name, "error": row["error"] if is_refused else None}
        for row in read_rows(WRITTEN)
        if (is_refused := NEWEST.name in row.get("refused", ()))
        or NEWEST.name in row.get("accepted", ())
    ]
    for row in (*written, *read_rows(RANDOM)):
        if row["vllm"] == NEWEST.name and (kind := mistake(row)):
            yield f"false {kind}: {row['command']} ({row['error'] or 'it starts'})"


def disagreements() -> Iterator[str]:
    name = NEWEST.name
    for cell in mmlab.matrix().cells:
        if cell.release == name and not cell.agrees:
            yield f"matrix: {cell.case} ({cell.measured}, calculated {cell.calculated})"
    yield from wrong_defaults(name)
    for run in json.loads(kv_cache.RECORD.read_text()):
        if run["release"] == name:
            ours = kv_cache.calculated(run["case"], name)
            if not kv_cache.has_the_same_cache(ours, run):
                yield f"KV cache: {run}, calculated {ours}"
    yield from wrong_commands()
    yield from unsorted_sites()
    _, records = open_records(mmlab.sample("matrix.json"))
    for version in {record.transformers for record in records if record.release == name}:
        if not transformers_rules(parse_version(version, "transformers")).is_known:
            yield f"it installs transformers {version}, which releases.toml does not know"


def main() -> int:
    print(f"\nChanges from vLLM {RELEASES[-2].name} to {NEWEST.name}")
    print(*(f"  {line}" for line in changes()), sep="\n")
    wrong = list(disagreements())
    print(f"\nThe calculation disagrees with {NEWEST.name} in {len(wrong)} places")
    print(*(f"  {line}" for line in wrong), sep="\n")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())

"""Runs the cases of data/matrix-cases.jsonl on real vLLM releases and writes data/matrix.json.

With release names as arguments it runs those alone. With --missing it runs only the cases that
have no record yet. All other records are kept.
"""

import datetime
import json
import sys
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from mmlab.analysis import matrix
from mmlab.analysis.verify import Verification, verify_case
from mmlab.core import storage
from mmlab.core.case import Case
from mmlab.core.errors import MmlabError
from mmlab.core.progress import silent
from mmlab.core.releases import NEWEST, RELEASES, RULE_CHANGES, find_release

PATH = Path(__file__).parents[1] / "data" / "matrix.json"
LAST_WITH_TRANSFORMERS_4_53 = Version("0.10.1")  # later releases do not import with it
GUARD = "meta-llama/Llama-Guard-4-12B"


def matrix_releases() -> list[str]:
    """Return each minor release, and each patch that changes a rule, is cited or is the last."""
    named = {"0.8.5.post1", NEWEST.name, *RULE_CHANGES}
    return [
        release.name
        for release in RELEASES
        if release.version.release[2:] == (0,) or release.name in named
    ]


def runs_on(row: matrix.Row, name: str) -> bool:
    release, _ = find_release(name)
    if row.releases:  # the newest release may have changed any rule, so it runs them all
        return name in row.releases or (release is NEWEST and not row.deployment.transformers)
    if row.deployment.transformers == "4.53.1":
        return release.version <= LAST_WITH_TRANSFORMERS_4_53
    return row.deployment.model != GUARD or "llama4" in release.families


def cases_for(name: str) -> dict[str, Case]:
    """Return the cases that are run on a release, by title."""
    return {
        title: Case(row.request, replace(row.deployment, vllm=name))
        for title, row in matrix.matrix_rows().items()
        if runs_on(row, name)
    }


def to_record(title: str, run: Verification) -> matrix.Record:
    versions = (run.deployment.vllm or "", run.deployment.transformers or "")
    return matrix.Record(title, *versions, *matrix.portable(run.measured, run.deployment.model))


def save(records: list[matrix.Record]) -> None:
    wanted = {release: cases_for(release) for release in matrix_releases()}
    kept = [record for record in records if record.case in wanted.get(record.release, ())]
    kept.sort(key=lambda record: Version(record.release))
    body = {"date": datetime.date.today().isoformat(), "records": kept}
    text = json.dumps(json.loads(storage.dump("matrix", matrix.MATRIX_VERSION, body)))
    storage.write_atomically(PATH, text.replace('{"case"', '\n{"case"').encode() + b"\n")


def main(releases: list[str], only_missing: bool) -> int:
    records = {(record.release, record.case): record for record in matrix.open_records(PATH)[1]}
    failures = 0
    for release in releases:
        cases = cases_for(release).items()
        for title, case in sorted(cases, key=lambda item: item[1].deployment.transformers or ""):
            if only_missing and (release, title) in records:
                continue
            try:
                run = verify_case(case, silent)
            except MmlabError as error:
                print(release, title, error, flush=True)
                failures += 1
                continue
            print(release, title, run.disagreements or "agrees", flush=True)
            records[release, title] = to_record(title, run)
        save(list(records.values()))
    return 1 if failures else 0


if __name__ == "__main__":
    named = [word for word in sys.argv[1:] if word != "--missing"]
    sys.exit(main(named or matrix_releases(), "--missing" in sys.argv))

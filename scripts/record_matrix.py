"""Runs the fixed requests on real vLLM releases and writes data/matrix.json.

With release names as arguments it runs those alone. With --missing it runs only the cases that
have no record yet. All other records are kept.
"""

import datetime
import json
import sys
from pathlib import Path

from packaging.version import Version

from mmlab.analysis import matrix
from mmlab.analysis.verify import verify_case
from mmlab.core import storage
from mmlab.core.errors import MmlabError
from mmlab.core.progress import silent

PATH = Path(__file__).parents[1] / "data" / "matrix.json"


def save(records: list[matrix.Record]) -> None:
    kept = [each for each in records if each.case in matrix.cases_for(each.release)]
    kept.sort(key=lambda each: Version(each.release))
    body = {"date": datetime.date.today().isoformat(), "records": kept}
    text = json.dumps(json.loads(storage.dump("matrix", matrix.MATRIX_VERSION, body)))
    storage.write_atomically(PATH, text.replace('{"case"', '\n{"case"').encode() + b"\n")


def main(releases: list[str], only_missing: bool) -> int:
    records = {(each.release, each.case): each for each in matrix.open_records(PATH)[1]}
    failures = 0
    for release in releases:
        cases = matrix.cases_for(release).items()
        for title, case in sorted(cases, key=lambda each: each[1].deployment.transformers or ""):
            if only_missing and (release, title) in records:
                continue
            try:
                run = verify_case(case, silent)
            except MmlabError as error:
                print(release, title, error, flush=True)
                failures += 1
                continue
            print(release, title, run.disagreements or "agrees", flush=True)
            records[release, title] = matrix.to_record(title, run)
        save(list(records.values()))
    return 1 if failures else 0


if __name__ == "__main__":
    named = [word for word in sys.argv[1:] if word != "--missing"]
    sys.exit(main(named or matrix.matrix_releases(), "--missing" in sys.argv))

"""Add a vLLM release: record all that its wheel can tell, and print what changed.

    python scripts/add_release.py RELEASE    (make release V=RELEASE)

The exit status is 1 if the calculation now disagrees with the release. Each disagreement needs a
rule in mmlab/facts/releases.toml or flag_rules.toml, or an entry in known_errors/.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

import uv
from packaging.version import InvalidVersion, Version

ROOT = Path(__file__).parents[1]
TABLE = ROOT / "mmlab" / "facts" / "releases.toml"
END_OF_VLLM = "# The releases of transformers"


def upload_date(release: str) -> str:
    """Return the day on which the release's wheel was published."""
    command = [uv.find_uv_bin(), "pip", "compile", "-", "--quiet", "--no-deps"]
    wheel = ["--only-binary", ":all:", "--python-platform", "x86_64-manylinux_2_35"]
    lock = subprocess.run(
        [*command, *wheel, "--format", "pylock.toml"],
        input=f"vllm=={release}",
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    if lock.returncode:
        sys.exit(f"Could not find a wheel of vLLM {release}. Nothing was changed.")
    (package,) = tomllib.loads(lock.stdout)["packages"]
    return package["wheels"][0]["upload-time"].date().isoformat()


def add_to_table(release: str) -> None:
    """Give the release its block, with the rules of the one before it."""
    text = TABLE.read_text()
    newest = list(tomllib.loads(text)["vllm"])[-1]
    if Version(release) < Version(newest):
        sys.exit(f"{release} is older than {newest}, the newest in the table.")
    if release != newest:
        block = f'[vllm."{release}"]\ndate = "{upload_date(release)}"\n\n'
        TABLE.write_text(text.replace(END_OF_VLLM, block + END_OF_VLLM))


def main(release: str) -> int:
    add_to_table(release)
    # Each runs in a new process, which reads the tables that the ones before it wrote.
    steps = [
        ["scripts/record_flags.py", release],
        ["scripts/record_names.py", release],
        ["scripts/record_request_fields.py", release],
        ["scripts/record_public_names.py", release],
        ["scripts/error_sites.py"],
        ["scripts/record_matrix.py", release],
        ["-m", "scripts.record_commands", release],
        ["-m", "tests.support.kv_cache", release],
    ]
    for step in steps:
        print("Running", *step, flush=True)
        if subprocess.run([sys.executable, *step], cwd=ROOT, check=False).returncode:
            sys.exit("That step failed. Once it is fixed, run this again.")
    report = [sys.executable, "-m", "scripts.release_changes"]
    return subprocess.run(report, cwd=ROOT, check=False).returncode


if __name__ == "__main__":
    try:
        (asked,) = map(Version, sys.argv[1:])
    except (InvalidVersion, ValueError):
        sys.exit("Name one release, as in: make release V=0.36.0")
    if len(asked.release) < 3 or asked.is_prerelease or asked.local:
        sys.exit(f"Name a final release in full, such as 0.36.0, and not {asked}.")
    sys.exit(main(str(asked)))

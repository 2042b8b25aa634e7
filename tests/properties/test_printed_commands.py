"""Each command that mmlab prints passes its release's parser, and keeps the flags that it got."""

import contextlib
import os
import random
import re
from dataclasses import replace

import mmlab
from mmlab.core.flags import long_flag, parsers
from tests.support.broken_cases import break_one_place, results_of, sound_case
from tests.support.cases import public_reports, verdict_cases
from tests.support.commands import flag_names_in, parser_errors

KEY = "kq83hd72mzp41"
HARMLESS = ("--host", "0.0.0.0", "--api-key", KEY, "--download-dir", "~/hf models", "--seed", "3")


def checked_fixes(diagnosis):
    """Check each fixed command against the parser and the given command, and count them."""
    given = flag_names_in(diagnosis.deployment.command())
    fixed = [finding for finding in diagnosis.findings if finding.passing]
    for finding in fixed:
        deployment = finding.passing.deployment
        if deployment.offline:  # the LLM class has keywords that are not flags
            continue
        command = deployment.command()
        releases = [deployment.vllm] if deployment.vllm else [p.release for p in parsers()[::-1]]
        assert not all(parser_errors(command, release) for release in releases), command
        dropped = given - flag_names_in(command)
        assert [name for name in dropped if long_flag(name) not in finding.fix] == [], command
    return len(fixed)


def test_the_fixes_for_real_pastes():
    fixes = 0
    for case in (*verdict_cases(), *public_reports()):
        with contextlib.suppress(mmlab.MmlabError):
            fixes += checked_fixes(mmlab.diagnose(case.get("paste"), **case["arguments"]))
    assert fixes > 40


def test_the_commands_in_every_view_of_a_broken_case(tmp_path):
    generator, commands = random.Random(0), 0
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", "16"))):
        sound = sound_case(generator)
        case = break_one_place(replace(sound, flags=(*HARMLESS, *sound.flags)), generator)
        for name, result in results_of(case, tmp_path).items():
            if isinstance(result, mmlab.MmlabError):
                continue
            if name == "diagnose":
                checked_fixes(result)
            text = mmlab.text(result)
            assert KEY not in text
            for command in re.findall(r"(?m)^\s*(vllm serve .*)$", text):
                commands += 1
                assert {"host", "api_key", "download_dir", "seed"} <= flag_names_in(command)
                assert '--api-key "$VLLM_API_KEY"' in command
    assert commands

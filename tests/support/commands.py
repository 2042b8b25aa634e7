"""Checks a command that mmlab prints against the recorded parser of a vLLM release."""

import shlex

from mmlab.core.flags import parsers_for
from mmlab.read.flags import flag_name, split_flags
from mmlab.simulate.command.syntax import has_value, mistakes


def _is_a_choice(flag, parser):
    spec = parser.specs.get(flag_name(flag.spelling)[0])
    if not spec or not spec.choices or spec.values != "one" or not has_value(flag):
        return True
    return all(value in spec.choices or value.lower() in spec.choices for value in flag.values)


def parser_errors(command, vllm=None):
    """Return what the release's parser refuses in a `vllm serve` command, or in flags alone."""
    words = shlex.split(command)
    is_whole = "serve" in words
    flags, bare = split_flags(words[words.index("serve") + 1 :] if is_whole else words)
    parsers = parsers_for(vllm)
    errors = [str(mistake.why) for mistake in mistakes(flags, "vllm serve", parsers)]
    errors += [
        f"{flag} is not among the choices."
        for flag in flags
        if not any(_is_a_choice(flag, parser) for parser in parsers)
    ]
    return errors + [f"{word} belongs to no flag." for word in bare[is_whole:]]


def flag_names_in(command):
    """Return the names of a command's flags, to check that a fix has dropped none."""
    return {flag_name(flag.spelling)[0] for flag in split_flags(shlex.split(command))[0]}

"""The public functions' docstring examples, by what they need to run."""

import doctest

import mmlab

EXAMPLES = {
    "release": ["verify", "verify_many", "bisect"],
    "server": ["serve", "connect", "probe"],  # test_vllm_server.py runs these
    "model": [
        "set_up",
        "load",
        "best_engine",
        "classify",
        "measure",
        "compare_ids",
        "inspect",
        "explain",
    ],
}
EXAMPLES["offline"] = sorted({*mmlab.__all__} - {"MmlabError"}.union(*EXAMPLES.values()))


def run_example(name, **names):
    text, said = getattr(mmlab, name).__doc__, []
    test = doctest.DocTestParser().get_doctest(text, {"mmlab": mmlab, **names}, name, None, None)
    failed, tried = doctest.DocTestRunner().run(test, out=said.append, clear_globs=False)
    assert tried
    assert not failed, "".join(said)
    return test.globs

"""Child processes end with us, and builds survive interrupts and rivals."""

import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

import mmlab
from mmlab.core.progress import silent
from mmlab.real import install
from mmlab.real.child import Child, child_environment

PARENT = """
import time
from mmlab.real.child import Child, child_environment
with Child(["sh", "-c", "sleep 60 & echo started; sleep 60"], child_environment()) as child:
    while not child.last_line:
        time.sleep(0.01)
    print(flush=True)
    time.sleep(60)
"""


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_no_process_outlives_its_parent(sent):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    reset = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    with subprocess.Popen([sys.executable, "-c", reset + PARENT], **pipes) as parent:
        parent.stdout.readline()
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.send_signal(sent)
    assert len(family) >= 3
    assert not [p for p in psutil.wait_procs(family, 10)[1] if p.status() != psutil.STATUS_ZOMBIE]


def test_the_cause_is_the_root_error_not_its_echo():
    log = (
        "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] ValueError: No memory for the cache\n"
        "(APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above."
    )
    with Child(["echo", log], child_environment()) as child:
        child.finish(lambda: None)
    assert child.cause() == "ValueError: No memory for the cache"


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MMLAB_CACHE", str(tmp_path))


@pytest.mark.usefixtures("empty_cache")
def test_two_callers_build_once_after_an_interrupted_build():
    builds = []

    def interrupted(folder):
        folder.mkdir()
        raise KeyboardInterrupt

    def build(folder):
        builds.append(folder)
        folder.mkdir()
        time.sleep(0.2)
        (folder / "file").write_text("12345")

    with pytest.raises(KeyboardInterrupt):
        install.ensure("one", interrupted, silent)
    assert install.list_environments() == []
    (install.cache_root() / "one").mkdir()  # what a killed build leaves
    callers = [
        threading.Thread(target=install.ensure, args=("one", build, silent)) for _ in range(2)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for caller in callers:
            step(caller)
    assert len(builds) == 1
    assert install.list_environments() == [install.Environment("one", 5, True)]
    with pytest.raises(mmlab.MmlabError, match="no environment"):
        install.remove_environment("..")
    install.remove_environment("one")
    assert install.list_environments() == []

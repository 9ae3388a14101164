from tests.helpers import run_python

FORK_AND_REPORT = """
import os, signal
from dsanet_mmdet.cli.failures import run_guarded

def command():
    if os.fork() == 0:
        os._exit(signal.getsignal(signal.SIGTERM) != signal.SIG_DFL)
    assert callable(signal.getsignal(signal.SIGTERM))
    return os.waitstatus_to_exitcode(os.wait()[1])

raise SystemExit(run_guarded(command, ['train']))
"""


def test_a_forked_worker_has_no_python_handler_for_sigterm():
    run_python(FORK_AND_REPORT).assert_success()

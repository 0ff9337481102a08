"""What the other interop tests take for granted about llama.cpp's programs."""

import subprocess
import time

from oracles import llama_cpp
from tests.helpers import CALIBRATION, FIXTURE


def test_a_program_prints_its_last_lines_when_its_log_lags_behind():
    command = [llama_cpp.tool("perplexity"), "-m", FIXTURE, "-f", CALIBRATION, "-v"]
    command += ["-c", "128", "--chunks", "1"]
    log = b""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, pipesize=4096
    ) as process:
        while piece := process.stdout.read1():
            log += piece
            time.sleep(0.2)
    assert b"Final estimate" in log

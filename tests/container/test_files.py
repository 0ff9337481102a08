import subprocess
import sys

from tests.helpers import FIXTURE


def test_a_script_may_end_with_a_model_open():
    script = (
        "import os, ggufkit\n"
        f"os.kept = words = ggufkit.generate({str(FIXTURE)!r}, 'It was')\n"
        "next(words)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")

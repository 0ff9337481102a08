"""Reading the statistics that the bridge prints."""

import re


def figure(output, name):
    found = re.findall(rf"^  {name} +([\d.]+)", output, re.M)
    assert found, output
    return float(found[-1])


def assert_streamed(output, mode):
    assert {"cache": ", in a cache of", "hints": ", with hints"}[mode] in output, output
    if mode == "cache":  # and every byte that is used has gone through it
        assert figure(output, "hit rate") < 100 and figure(output, "bandwidth") > 0, output

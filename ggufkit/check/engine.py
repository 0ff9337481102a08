"""The user's own llama.cpp, as a judge of whether a model loads."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from ggufkit.bridge.library import bridge_environment
from ggufkit.check.findings import Check, Policy
from ggufkit.container.kinds import KINDS, kind_of
from ggufkit.container.model import Model
from ggufkit.errors import Finding, InputError, ModelError
from ggufkit.job import Job
from ggufkit.llamacpp.programs import require_preloadable
from ggufkit.store.locate import ModelPath
from ggufkit.table.paged import is_paged

_FOLDERS = (".", "bin", "build/bin")  # of a release, an installation and a source tree
# What makes a program load a file of each kind, run it briefly, and end. Given no probabilities to
# compare with, llama-perplexity ends after warming up, and so suits what predicts no token.
_LOADS = {
    "model": ("completion", "-c", "256", "-p", "a", "-n", "1", "-no-cnv"),
    **dict.fromkeys(("embedder", "reranker"), ("perplexity", "-b", "512", "--kl-divergence")),
}
_COMPLAINT = re.compile(r"error|failed|assert|what\(\)|^[\d.]+ E ", re.IGNORECASE)


class Engine:
    def __init__(self, folder: ModelPath, job: Job) -> None:
        self.folder, self._threads = Path(folder), job.threads

    def program(self, name: str) -> str:
        places = os.pathsep.join(str((self.folder / each).absolute()) for each in _FOLDERS)
        if not (found := shutil.which(f"llama-{name}", path=places)):
            raise InputError(
                f"--engine {self.folder} has no llama-{name}",
                "Name the folder that holds llama.cpp's programs",
            )
        return found

    def run(self, model: Model, name: str, *words: object) -> str:
        """All that the program printed. Weights are not repacked, which would need RAM for all."""
        command = [self.program(name), "-m", model.path.absolute(), "-t", self._threads, *words]
        arguments, environment = [*map(str, command), "--no-repack"], dict(os.environ)
        if is_paged(model):
            require_preloadable(arguments)
            environment |= bridge_environment()
        done = subprocess.run(
            arguments, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT, text=True, errors="replace",
        )  # fmt: skip
        if done.returncode:
            message = f"{arguments[0]} cannot run {model.path}: {complaint_in(done.stdout)}"
            raise ModelError("engine.refused", f"{message} (exit code {done.returncode})")
        return done.stdout

    def check_loading(self, model: Model, policy: Policy) -> Check:
        kind = kind_of(model)
        if kind not in _LOADS:
            return Check("engine", "skipped", f"llama.cpp does not run {KINDS[kind]} by itself")
        name, *words = _LOADS[kind]
        try:
            self.run(model, name, *words)
        except ModelError as error:
            return policy.check("engine", "it does not run", [Finding(error.rule, str(error))])
        way = ", through the bridge" * is_paged(model)
        return policy.check("engine", f"{self.program(name)} runs it{way}", [])


def complaint_in(output: str) -> str:
    """The first error is the cause, and those after it are its consequences."""
    lines = [line.strip() for line in output.splitlines() if line.strip()] or ["it said nothing"]
    return re.sub(r"^[\d.]+ [EW] ", "", next(filter(_COMPLAINT.search, lines), lines[-1]))

"""Random chains of steps, copies, renames and --force, over models that share folders."""

import os
import random
import shutil
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from click.testing import CliRunner

import ggufkit
from ggufkit.cli.main import cli
from ggufkit.container.model import open_model, stem_of
from ggufkit.store.manifest import manifest_of, manifest_path, undo_files
from ggufkit.table.model import files_of
from tests.helpers import HELD_OUT, contents, run, toy_model

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 12))]
MOVES = 45
CANNOT_RUN = ggufkit.Policy(ignore=("key.missing", "tensor.missing"))  # a toy is only a table
MACHINE = ("--ram-gib", 0.0005, "--reserve-gib", 0, "--ctx", 16, "--layout", "hdd")
STEPS = [
    ("repack", "--cluster-ngrams", "--corpus", "one.txt", "--hot-gib", 0.0001),
    ("repack", "--cluster-ngrams", "--corpus", "two.txt", "--hot-gib", 0.0001),
    (
        "repack",
        "--cluster-ngrams",
        "--corpus",
        "two.txt",
        "--max-profiled-rows",
        900,
        "--hot-gib",
        0,
    ),
    ("repack", "--hot-gib", 0.0002),
    ("repack", "--set", "general.name=x"),
    ("repack", "--set", "general.name=y"),
    ("repack", "--table-type", "F16"),
    ("merge",),
    ("split", "--max-size", "800K"),
    ("split", *MACHINE),
    *[("split", *MACHINE, "--cold-dir", "nas")] * 3,
    ("split", *MACHINE, "--cold-dir", "a"),
]


@dataclass(frozen=True)
class Kept:
    """A model that the user has."""

    main: Path
    data: list  # of the files that running it needs
    earlier: tuple = ()  # the files of each source that it can be restored to, the latest first


def data_of(main):
    return [path.read_bytes() for path in files_of(open_model(main))]


def whole(main):
    """Return the bytes of a model's files, with its manifest and undo files, by name."""
    model = open_model(main)
    manifest = manifest_of(model)
    extras = [manifest_path(main), *undo_files(model, manifest)] if manifest else []
    return {path.name: path.read_bytes() for path in files_of(model) + extras}


def tree():
    """A scratch file is left out, which on Windows has a name for as long as it is open."""
    paths = (path for path in Path().glob("*/*") if not path.name.startswith(".ggufkit-"))
    return {path: path.lstat().st_mtime_ns for path in paths}


class World:
    def __init__(self, seed):
        self.random, self.folders, self.models = random.Random(seed), ["a", "b"], {}
        self.seen = Counter()
        for name in (*self.folders, "nas"):
            Path(name).mkdir()
        text = HELD_OUT.read_text()
        Path("one.txt").write_text(text[:3000])
        Path("two.txt").write_text(text[3000:6000])
        for number, folder in enumerate(self.folders):
            self.keep(toy_model(f"{folder}/toy{number}.gguf", seed=number))

    def keep(self, main, earlier=()):
        self.models.pop((main.parent, stem_of(main)), None)
        self.models[main.parent, stem_of(main)] = Kept(main, data_of(main), earlier)

    def any_model(self):
        """Pick a model. It is often the latest, so that chains grow long."""
        models = list(self.models.values())
        return self.random.choice([models[-1], self.random.choice(models)])

    def step(self):
        source, pick = self.any_model(), self.random.choice
        output = Path(pick(self.folders), pick(["p.gguf", "q.gguf"]))
        words = [*pick(STEPS), source.main, "-o", output, *pick([(), ("--force",), ("--force",)])]
        words += ["--link", pick(["auto", "auto", "copy", "symlink"])]
        before, files = tree(), whole(source.main)
        result = CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)
        assert "a bug" not in result.stderr, words
        if result.exit_code:
            assert result.exit_code == 2 and tree() == before, words
            return
        announced = result.stdout.partition("Wrote")[0].partition("deleting")[2].split()
        assert {str(path) for path in before.keys() - tree().keys()} <= set(announced), words
        self.seen["replaced"] += (output.parent, output.stem) in self.models
        first = result.stdout.partition("Wrote ")[2].split()[0].rstrip(",")
        exact = "The change is exact" in result.stdout
        self.keep(output.with_name(first), (files, *source.earlier) if exact else ())

    def copy_folder(self):
        old, new = self.random.choice(self.folders), f"copy{len(self.folders)}"
        if len(self.folders) < 4:
            shutil.copytree(old, new, symlinks=True)
            self.folders.append(new)
            for (folder, stem), kept in list(self.models.items()):
                if folder == Path(old):
                    self.models[Path(new), stem] = replace(kept, main=Path(new, kept.main.name))

    def rename(self):
        """Rename or copy a model. Table files keep their names, and the manifest may stay."""
        kept, stem = self.any_model(), f"kept{self.random.getrandbits(24)}"
        old, moving = stem_of(kept.main), self.random.random() < 0.5
        model = open_model(kept.main)
        paths = [shard.path for shard in model.shards]
        with_manifest = manifest_of(model) and self.random.random() < 0.7
        if moving and any(kept.main.parent.glob(f".{old}*-lent")):
            return  # the user would break a symlinked output, and not ggufkit
        for path in paths + ([manifest_path(kept.main)] if with_manifest else []):
            new = path.with_name(path.name.replace(old, stem, 1))
            path.rename(new) if moving else shutil.copy(path, new)
        if moving:
            del self.models[kept.main.parent, old]
        main = kept.main.with_name(kept.main.name.replace(old, stem, 1))
        earlier = kept.earlier if with_manifest else ()
        self.models[main.parent, stem] = replace(kept, main=main, earlier=earlier)

    def check(self):
        for kept in self.models.values():
            assert data_of(kept.main) == kept.data, kept.main

    def restore_all(self):
        for number, kept in enumerate(self.models.values()):
            report = ggufkit.validate(kept.main, policy=CANNOT_RUN)
            assert report.passed, report
            model = kept.main
            for depth, files in enumerate(kept.earlier):
                run("restore", model, "-o", model := f"back{number}-{depth}")
                assert contents(model) == files, kept.main
                self.seen["restored further"] += depth > 0


@pytest.mark.parametrize("seed", SEEDS)
def test_every_other_model_stays_whole_and_every_exact_chain_restores(seed):
    world = World(seed)
    for _ in range(MOVES * (2 if os.name == "nt" else 1)):  # It refuses the moves with symlinks.
        (move,) = world.random.choices([world.step, world.rename, world.copy_folder], [12, 3, 1])
        move()
        world.check()
    world.restore_all()
    assert world.seen["replaced"] and world.seen["restored further"]

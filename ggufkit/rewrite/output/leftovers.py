"""What becomes of the old output that a new one replaces."""

from dataclasses import dataclass, field
from pathlib import Path

from ggufkit.container.atomic import identity, link_chain
from ggufkit.container.files import digest_of
from ggufkit.errors import ModelError, OutputError
from ggufkit.rewrite.output import neighbours
from ggufkit.rewrite.output.plan import Plan
from ggufkit.store.manifest import FileEntry, manifest_path, present_owner, read_manifest


@dataclass(frozen=True)
class Leftovers:
    """The old output's files that no new file takes the place of."""

    deleted: list[Path] = field(default_factory=list)
    kept: dict[Path, str] = field(default_factory=dict)  # and why


def leftovers_of(plan: Plan) -> Leftovers:
    """Refuses a plan that would replace a file which another model needs."""
    targets = {identity(path) for path in plan.targets}
    old = _old_files(plan, targets)
    users = neighbours.users(plan.main.parent, targets | set(map(identity, old)))
    for file in plan.files:
        if (user := users.get(identity(file.path))) and not file.named_by_content:
            raise OutputError(f"{file.path} is needed by {_describe(user)}. {_remedy(user)}")

    inputs = set().union(*map(link_chain, plan.source + plan.inputs))
    result = Leftovers()
    for path, entry in old.items():
        if user := users.get(identity(path)):
            if identity(path) not in targets:
                result.kept[path] = f"it is needed by {_describe(user)}"
        elif identity(path) not in inputs:
            if identity(path) not in targets:
                result.deleted.append(path)
            if entry.elsewhere and path.is_symlink():
                result.kept[path.resolve()] = "a copy of the old model may need it"
    return result


def is_shared(plan: Plan, path: Path, digest: str) -> bool:
    """Whether another model already uses these very bytes under this name."""
    own = {identity(each) for each in (path, *plan.targets)}
    own |= set(map(identity, _old_files(plan, own)))
    used = path.exists() and identity(path) in neighbours.users(path.parent, own)
    return used and digest_of(path) == digest


def _old_files(plan: Plan, targets: set[Path]) -> dict[Path, FileEntry]:
    """Empty if the old main file has gone: then it may live on under another name."""
    keeper = manifest_path(plan.main)
    try:
        manifest = read_manifest(keeper)
    except (FileNotFoundError, ModelError):
        return {}
    main = present_owner(keeper, manifest)
    if not main or targets.isdisjoint(map(identity, (keeper, main))):
        return {}
    files = {keeper.with_name(entry.name): entry for entry in manifest.files}
    files[keeper] = FileEntry(keeper.name, keeper.stat().st_size, "", "manifest")
    return {
        path: entry
        for path, entry in files.items()
        if (path.stat().st_size == entry.size if path.is_file() else path.is_symlink())
    }


def _describe(user: Path) -> str:
    return (
        f"an output of --link symlink, going by {user.name}"
        if neighbours.is_marker(user)
        else user.name
    )


def _remedy(user: Path) -> str:
    if neighbours.is_marker(user):
        return "Choose another -o; or if you no longer need that output, delete that marker"
    return "Choose another -o"

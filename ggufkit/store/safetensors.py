"""A model in safetensors, on the hub or in a folder, and its conversion into ggufkit's cache."""

import json
import logging
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from blake3 import blake3
from huggingface_hub.utils import SafetensorsFileMetadata

from ggufkit import system
from ggufkit.container import atomic
from ggufkit.decoding import read_text
from ggufkit.errors import InputError
from ggufkit.job import Job, ordered_map
from ggufkit.llamacpp.converter import Converter, find_script
from ggufkit.store.download import download, not_fetched
from ggufkit.store.http import explained
from ggufkit.store.locate import PROJECTOR_PREFIX
from ggufkit.store.servers import Repository
from ggufkit.units import format_size

_CONFIG = "config.json"
# The converter gets only data: no code, and no pickles. Folders such as 1_Pooling belong to an
# embedder. Mistral's repositories hold their weights a second time, as consolidated.safetensors.
_NEEDED = re.compile(
    r"(\d+_\w+/)?(?!consolidated|\.|.*\.(manifest|undo)\.json)[^/]+"
    r"\.(safetensors|json|jinja|txt|model|tiktoken)|README\.md"
)
# Those of these files whose change calls for a new conversion. The others may be the user's notes.
_DECISIVE = re.compile(r"safetensors|config|token|vocab|merges|template|modules|\.model$")
_NO_PROJECTOR = "no-projector.txt"  # It lies beside a conversion, and says why that has none.
# The weights in one stored value, for the types that pack several. GPTQ's 4-bit files use I32.
_PACKED = {"I32": 8, "U32": 8, "U8": 2}
_TABLE = re.compile(r"ngram_embed|engram\.embed|embed_tokens_per_layer")  # an n-gram table's names
_MTP = re.compile(r"(^|\.)(mtp|eh_proj)\.")
_PARALLEL_HEADERS = 8
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Safetensors:
    """The files of such a model. If `repository` is set, the paths are those that it lists."""

    origin: str  # the folder or address, for messages and commands
    folder: Path
    files: list[Path]
    repository: Repository | None = None
    drops_mtp: bool = False  # whether converting leaves out its multi-token prediction blocks

    @property
    def name(self) -> str:
        """The model's name, from which the converter derives `general.name`."""
        if self.repository:
            return "-".join(self.folder.parts)
        parts = self.folder.resolve().parts
        cached = [part.rpartition("--")[2] for part in parts if part.startswith("models--")]
        return cached[-1] if cached else parts[-1]

    @cached_property
    def config(self) -> dict[str, Any]:
        path = self.folder / _CONFIG
        try:
            return {**json.loads(read_text(self._local([path], Job(), {})[path]))}
        except (ValueError, TypeError) as error:
            cause = f"the {_CONFIG} of {self.origin} is damaged ({error})"
            raise InputError(cause, "Get it again") from None

    @cached_property
    def weights(self) -> Counter[str]:
        """The number of weights of each data type, such as BF16."""
        counts = Counter[str]()
        for kind, count in self._tensors.values():
            counts[kind] += count
        return counts

    @property
    def weights_outside_table(self) -> int:
        return sum(count for name, (_, count) in self._tensors.items() if not _TABLE.search(name))

    @property
    def has_mtp(self) -> bool:
        return any(map(_MTP.search, self._tensors))

    @cached_property
    def _tensors(self) -> dict[str, tuple[str, int]]:
        """Each tensor's data type and number of weights, from the files' headers."""
        paths = [path for path in self.files if path.suffix == ".safetensors"]
        return {
            name: (tensor.dtype, tensor.parameter_count * _PACKED.get(tensor.dtype, 1))
            for header in ordered_map(self._header, paths, _PARALLEL_HEADERS)
            for name, tensor in header.tensors.items()
        }

    @property
    def float_type(self) -> str:
        """The converter's --outtype that loses nothing. BF16 holds dequantized weights too."""
        commonest = max(self.weights, key=self.weights.__getitem__, default="")
        return {"F16": "f16", "F32": "f32"}.get(commonest, "bf16")

    @property
    def converted_size(self) -> int:
        """An upper estimate of the bytes of the GGUF."""
        return self.weights.total() * (4 if self.float_type == "f32" else 2)

    def converted(self, job: Job) -> Path:
        """Return the path of the model as a GGUF. It is converted, unless that was done before.

        A vision model's projector lies beside it. If the job names a converter, only that
        one's conversion will do.
        """
        script = find_script(job.converter) if job.converter else None
        if earlier := self.earlier_conversion(script):
            log.info("using %s, which was converted earlier", earlier)
            _warn_of_lost_projector(earlier)
            return earlier
        if self.repository and not self.repository.is_complete:
            cause = f"the hub's cache may hold only a part of {self.origin}"
            raise InputError(cause, "Try again when the hub can be reached")
        if not job.fetch:
            raise not_fetched(self.origin, f"converted to {format_size(self.converted_size)}")
        tool = Converter.probe(script or find_script(None))
        has_projector = tool.has_projector(self.config, self.origin)
        target = self._cache / _digest_of(tool.script) / f"{self.name}.gguf"
        local = self._local(self.files, job, {target: self.converted_size})
        log.info("converting %s with %s", self.origin, tool.script)
        with atomic.locked(target.parent):
            if not target.exists():
                self._convert(tool, local, target, has_projector)
        size = format_size(sum(path.stat().st_size for path in target.parent.iterdir()))
        log.info("the converted model (%s) is kept for other sizes, as %s", size, target)
        _warn_of_lost_projector(target)
        return target

    def earlier_conversion(self, script: Path | None = None) -> Path | None:
        """Return the latest GGUF that `script`, or else any converter, made of these files."""
        folders = self._cache.glob(_digest_of(script) if script else "[!.]*")
        found = filter(Path.exists, (folder / f"{self.name}.gguf" for folder in folders))
        return max(found, key=lambda path: path.stat().st_mtime_ns, default=None)

    @cached_property
    def _cache(self) -> Path:
        """The folder for the conversions of this version of the files."""
        if self.repository:
            version = [self.repository.uri.id, self.repository.commit]
        else:
            files = (path for path in self.files if _DECISIVE.search(path.name))
            version = [f"{path.resolve()} {atomic.stamp_of(path)}" for path in files]
        digest = blake3(json.dumps(version).encode()).hexdigest(4)
        name = f"{self.name}-no-mtp" if self.drops_mtp else self.name
        return system.cache_folder() / "converted" / f"{name}-{digest}"

    def _convert(
        self, tool: Converter, local: Mapping[Path, Path], target: Path, has_projector: bool
    ) -> None:
        """Convert in a hidden folder, and give it its name only when all of it is complete."""
        scratch = atomic.hidden_path(target.parent)
        shutil.rmtree(scratch, ignore_errors=True)  # A killed run may have left it.
        (made := scratch / "made").mkdir(parents=True)
        try:
            files = {path.relative_to(self.folder): file for path, file in local.items()}
            url = f"https://huggingface.co/{self.repository.uri.id}" if self.repository else None
            run = tool.prepare(scratch / "model" / self.name, files, self.float_type, url)
            self._convert_text(run, made / target.name)
            projector = made / f"{PROJECTOR_PREFIX}{target.name}"
            try:
                if has_projector:
                    run(projector, None, "--mmproj")
            except InputError as error:
                projector.unlink(missing_ok=True)
                (made / _NO_PROJECTOR).write_text(error.cause, "utf-8", "replace")
            shutil.rmtree(target.parent, ignore_errors=True)  # The user deleted only the model.
            made.rename(target.parent)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _convert_text(self, run: Callable[..., None], output: Path) -> None:
        """Convert the language model, with --no-mtp if it is to have no MTP blocks.

        Without that flag the converter refuses a fine-tune that has lost its blocks, and with it,
        an architecture for which it lacks the flag. It does either before it writes anything.
        """
        first, second = (["--no-mtp"], []) if self.drops_mtp else ([], ["--no-mtp"])
        try:
            run(output, self.converted_size, *first)
        except InputError as error:
            if output.exists() or (self.has_mtp and not self.drops_mtp):
                raise
            try:
                run(output, self.converted_size, *second)
            except InputError:
                raise error from None

    def _local(
        self, paths: Iterable[Path], job: Job, later: Mapping[Path, int]
    ) -> dict[Path, Path]:
        if self.repository:
            return download(self.repository, paths, job, later)
        atomic.check_space(later, "converting", "put XDG_CACHE_HOME on another drive")
        return {path: path for path in paths}

    def _header(self, path: Path) -> SafetensorsFileMetadata:
        remote = self.repository
        try:
            if not remote or remote.cached(path):
                local = (remote and remote.cached(path)) or path
                return hub.parse_local_safetensors_file_metadata(local)
            with explained(remote.address(path)):
                parse = hub.HfApi().parse_safetensors_file_metadata
                return parse(remote.uri.id, remote.names[path], **remote.version)
        except hub.errors.SafetensorsParsingError:
            cause = f"{path.name} of {self.origin} is not a whole safetensors file"
            raise InputError(cause, "Download it again. In a clone, run: git lfs pull") from None


def safetensors_in(
    origin: str, folder: Path, repository: Repository | None = None
) -> Safetensors | None:
    """Return the model in a local folder or in one of a repository, or None if it has none."""
    if not (repository.has if repository else Path.is_file)(folder / _CONFIG):
        return None
    paths = repository.listed() if repository else sorted([*folder.glob("*"), *folder.glob("*/*")])
    files = [path for path in paths if _NEEDED.fullmatch(path.relative_to(folder).as_posix())]
    has_weights = any(path.suffix == ".safetensors" for path in files)
    return Safetensors(origin, folder, files, repository) if has_weights else None


def _warn_of_lost_projector(converted: Path) -> None:
    if (reason := converted.with_name(_NO_PROJECTOR)).exists():
        message = "it has no projector, and so takes only text: %s. To try again, delete %s"
        log.warning(message, reason.read_text("utf-8"), converted.parent)


def _digest_of(script: Path) -> str:
    """Return a short digest of the converter's code, most of which lies in a package beside it."""
    sources = [script, *sorted(script.parent.glob("conversion/*.py"))]
    return blake3(b"".join(map(Path.read_bytes, sources))).hexdigest(4)

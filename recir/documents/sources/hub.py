"""Downloads a model that is named as on the Hugging Face hub: its data alone, and never code."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from recir.documents.sources import hugging_face
from recir.documents.sources.texts import FOLDER_FILES
from recir.errors import RecirError, UsageError, missing_extra
from recir.formats.paths import expanded

_SCHEME = "hf://"
_NAME = re.compile(
    rf"({_SCHEME})?"
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w.-]+))?(/(?P<file>[^*?\[]+\.gguf))?",
    re.ASCII,
)
_SUFFIX = re.compile(r"\.[A-Za-z]\w*$")  # unlike the end of Qwen3-0.6B
_USUAL_FOLDERS = (
    *("model", "models", "checkpoint", "checkpoints", "ckpt", "weights", "nodes", "data"),
    *("out", "output", "outputs", "results", "runs", "experiments", "build", "tmp"),
)
_SHARD = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")
_MOST_LISTED = 12


def fetched(source: Any, shown: bool, with_weights: bool = True) -> Any:
    """The local path of a hub name. Anything else is returned as it is."""
    if (name := _parsed(source)) is None:
        if isinstance(source, str):
            _refuse_near_miss(source)
        return source
    with _hub(name, shown) as hub:
        if file := name["file"]:
            path = _snapshot(hub, name, [_SHARD.sub(r"-*\1", file)]) / file
            if not path.is_file():
                raise UsageError(f"{name['repo']} has no file {file}; {_gguf_files(hub, name)}")
            return path
        folder = _snapshot(hub, name, ["config.json", "adapter_config.json", *FOLDER_FILES])
        if (config := hugging_face.config_beside(str(folder))) is None:
            raise UsageError(f"{name['repo']} has no config.json; {_gguf_files(hub, name)}")
        hugging_face.read_config(config)  # refuses another family before the long download
        if not with_weights:
            return folder
        hugging_face.refuse_adapter(folder)
        named = hugging_face.read_object(config).get("transformers_weights")
        patterns = ["model*.safetensors", "model.safetensors.index.json"]
        patterns += [named] if isinstance(named, str) and ".safetensors" in named else []
        # By the commit, which is the folder's name, so that all files are of one revision.
        folder = _snapshot(hub, name, patterns, folder.name)
        if not any(folder.rglob("*.safetensors")):
            raise UsageError(f"{name['repo']} has no safetensors; {_gguf_files(hub, name)}")
        return folder


def tokenizer_files(source: Any, shown: bool) -> Path:
    """The tokenizer.json that a path or a hub name stands for."""
    if name := _parsed(source):
        with _hub(name, shown) as hub:
            source = _snapshot(hub, name, list(FOLDER_FILES))
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"tokenizer must be a path or a hub name, not {type(source).__name__}")
    path = Path(expanded(source))
    if not (file := path / "tokenizer.json" if path.is_dir() else path).is_file():
        raise UsageError(f"there is no tokenizer {file}")
    return file


def _parsed(source: Any) -> re.Match[str] | None:
    name = _NAME.fullmatch(source) if isinstance(source, str) else None
    if name is None or ".." in source.split("/"):
        return None
    return name if source.startswith(_SCHEME) or not _looks_local(source) else None


def _refuse_near_miss(source: str) -> None:
    """Says how to write a hub name, where a text that is none was probably meant as one."""
    if source.startswith(_SCHEME):
        raise UsageError(f"{source} must be {_SCHEME}owner/name or {_SCHEME}owner/name/file.gguf")
    name = _NAME.fullmatch(source)
    if name and not _SUFFIX.search(name["repo"]) and not os.path.exists(source):
        raise UsageError(f"there is no file {source}; for the hub, write {_SCHEME}{source}")


def _looks_local(path: str) -> bool:
    """Whether `folder/name` may be a mistyped path, which is private and must not be sent."""
    folder, _, name = path.partition("/")
    if os.path.lexists(folder) or _SUFFIX.search(name) or folder.lower() in _USUAL_FOLDERS:
        return True
    try:
        similar, above = difflib.get_close_matches(folder, os.listdir(), 8), Path.cwd().parents
    except OSError:  # the working folder is unreadable or gone
        return False
    meant = [Path(each, name) for each in similar] + [each / path for each in above]
    return any(map(os.path.lexists, meant))


@contextmanager
def _hub(name: re.Match[str], shown: bool) -> Iterator[Any]:
    try:
        import huggingface_hub
        from huggingface_hub import utils
    except ImportError as error:
        advice = missing_extra("huggingface_hub", "lm")
        raise type(advice)(f"there is no file {name[0]}; as a hub name, {advice}") from error
    try:
        with nullcontext() if shown else _without_bars(utils):
            yield huggingface_hub
    except RecirError:
        raise
    except Exception as error:  # the hub's client and its HTTP library share no narrower base
        reason = " ".join(str(error).split())[:300]
        raise UsageError(
            f"there is no file {name[0]}, and it cannot be fetched from the hub: {reason}"
        ) from error


@contextmanager
def _without_bars(utils: Any) -> Iterator[None]:
    """The client has only a global switch, and its own variable overrides that."""
    if "HF_HUB_DISABLE_PROGRESS_BARS" in os.environ or utils.are_progress_bars_disabled():
        yield
        return
    utils.disable_progress_bars()
    try:
        yield
    finally:
        utils.enable_progress_bars()


def _snapshot(hub: Any, name: re.Match[str], patterns: list[str], commit: str = "") -> Path:
    revision = commit or name["revision"]
    return Path(hub.snapshot_download(name["repo"], revision=revision, allow_patterns=patterns))


def _gguf_files(hub: Any, name: re.Match[str]) -> str:
    files = hub.list_repo_files(name["repo"], revision=name["revision"])
    if not (found := [file for file in files if file.endswith(".gguf")]):
        return "it has no GGUF file either"
    return f"name one of its files, as {_SCHEME}{name['repo']}/{', '.join(found[:_MOST_LISTED])}"

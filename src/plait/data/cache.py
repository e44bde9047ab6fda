"""Tokenises a data set once, into files that every rank and every later run maps."""

import hashlib
import json
import multiprocessing
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from plait.config.data import DataSettings
from plait.data.corpus import Corpus, Tally
from plait.data.encode import TEXT, Encoder, in_chunks
from plait.data.indexed import map_array, read_indexed
from plait.data.media import table
from plait.data.media.frames import stamp_of
from plait.data.progress import Report, reporting
from plait.data.records import ContentError, Record
from plait.data.sources import Source
from plait.errors import UserError

_CHUNK_ROWS = 1024
_POSITIONS = ("ends", "span_starts", "span_stops", "part_ends")
_MEDIA = "media_"  # before the names of a MediaTable's arrays


@dataclass(frozen=True)
class Tokenised:
    corpus: Corpus
    tally: Tally
    digest: str  # of the tokens, boundaries and weights


def cache_folder() -> Path:
    if folder := os.environ.get("PLAIT_CACHE"):
        return Path(folder).expanduser() / "data"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "plait" / "data"


def load_tokenised(
    source: Source, encoder: Encoder, settings: DataSettings, show_progress: bool
) -> Tokenised:
    if source.is_indexed and encoder.task != "causal_lm":
        raise UserError(f"{source.spec} holds plain text, which {encoder.task} cannot learn from.")
    if source.is_indexed and encoder.route_shape:
        raise UserError(f"{source.spec} holds no routes for --router_replay_mode R3.")
    key: list[object] = [_code_version(), source.version()]
    if not source.is_indexed:
        key += [encoder.identity, encoder.vocab_size, settings.strict]
        if encoder.placer is not None and encoder.placer.vision_root is not None:
            key.append(str(Path(encoder.placer.vision_root).resolve()))
    folder = cache_folder() / f"{source.name}-{digest_of(key)[:24]}"

    def build(draft: Path, report: Report) -> dict[str, Any]:
        if source.is_indexed:
            return _scan_indexed(source, report)
        return _write_corpus(draft, source, encoder, settings.dataset_num_proc, report)

    try:
        if not _is_whole(folder):
            with reporting(f"Preparing {source.name}", show_progress) as report:
                _build_once(folder, build, report)
        facts = json.loads((folder / "facts.json").read_bytes())
        if "error" in facts:
            raise ContentError(facts["error"])
        if source.is_indexed:
            corpus = read_indexed(source.files[0])
        else:
            arrays = facts["dtypes"].items()
            mapped: dict[str, Any] = {name: map_array(folder / name, kind) for name, kind in arrays}
            if encoder.placer is not None:
                media = {name: mapped.pop(_MEDIA + name) for name in table.DTYPES}
                mapped["media"] = table.MediaTable(encoder.placer.format, **media)
            corpus = Corpus(**mapped, route_shape=encoder.route_shape)
    except OSError as error:
        raise UserError(
            f"Cannot use the token cache in {folder.parent}: {error.strerror or error}. "
            "Set PLAIT_CACHE to a folder that is writable and has room."
        ) from None
    return Tokenised(corpus, Tally.from_json(facts["tally"]), facts["digest"])


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


@cache
def _code_version() -> str:
    """Tokens depend on the code that reads and renders rows, too."""
    package = Path(__file__).parent
    names = "cache co* encode media/* readers/* records render routes rows supervision t*"
    files = sorted(path for name in names.split() for path in package.glob(f"{name}.py"))
    code = [path.read_text(encoding="utf-8") for path in files]
    return digest_of([code, *map(version, ("plait", "transformers", "tokenizers"))])


def _is_whole(folder: Path) -> bool:
    try:
        facts = json.loads((folder / "facts.json").read_bytes())
        images = facts.get("tally", {}).get("stamps", {})
        return all(
            (folder / name).stat().st_size == size for name, size in facts["sizes"].items()
        ) and all(stamp_of(Path(path)) == stamp for path, stamp in images.items())
    except (OSError, ValueError, KeyError):
        return False


def _build_once(
    folder: Path, build: Callable[[Path, Report], dict[str, Any]], report: Report
) -> None:
    """One process builds. The others wait on the lock, with no limit, and show its progress."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = folder.with_suffix(".draft")
    status = draft / "status"

    def report_to_all(text: str) -> None:
        status.write_text(text, encoding="utf-8")
        report(text)

    with _locked(folder.with_suffix(".lock"), status, report):
        if _is_whole(folder):
            return
        for leftover in (folder, draft):
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir()
        try:
            try:
                facts = build(draft, report_to_all)
            except ContentError as error:  # kept, so that the other ranks need not find it again
                facts = {"error": str(error)}
            for path in list(draft.iterdir()):
                if path.name not in facts.get("dtypes", ()):
                    path.unlink()
            facts["sizes"] = {path.name: path.stat().st_size for path in draft.iterdir()}
            (draft / "facts.json").write_text(json.dumps(facts))
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def _locked(path: Path, status: Path, report: Report) -> Iterator[None]:
    lock = FileLock(path)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.25)
        except Timeout:
            try:
                report(status.read_text(encoding="utf-8"))
            except OSError:
                report("waiting for another process")
    try:
        yield
    finally:
        lock.release()


def _write_corpus(
    draft: Path, source: Source, encoder: Encoder, processes: int, report: Report
) -> dict[str, Any]:
    small = max(encoder.vocab_size, len(encoder.tokenizer)) <= 1 << 16
    dtypes = {
        "tokens": "<u2" if small else "<i4",
        "span_weights": "<f4",
        "routes": "<i2",
        "labels": "u1",
    }
    dtypes |= dict.fromkeys((*_POSITIONS, "label_ends"), "<i8")
    if encoder.placer is not None:
        dtypes |= {_MEDIA + name: dtype for name, dtype in table.DTYPES.items()}
    digests = {name: hashlib.sha256() for name in dtypes}
    total, rows, tokens = Tally(), 0, 0
    with ExitStack() as stack:
        files = {name: stack.enter_context((draft / name).open("wb")) for name in dtypes}
        for corpus, tally in _encode_all(source, encoder, processes):
            offsets = dict.fromkeys(_POSITIONS, tokens) | {"label_ends": files["labels"].tell()}
            arrays = dict(vars(corpus))
            if corpus.media is not None:
                arrays |= {_MEDIA + name: array for name, array in vars(corpus.media).items()}
                offsets |= {"media_starts": tokens, "media_stops": tokens}
                offsets["media_item_ends"] = files["media_items"].tell()
            for name, dtype in dtypes.items():
                array = arrays[name] + offsets.get(name, 0)
                files[name].write(array.astype(dtype).data)
                digests[name].update(array.data)
            total.add(tally)
            rows, tokens = rows + len(corpus.ends), tokens + len(corpus.tokens)
            report(f"{rows:,} rows, {tokens:,} tokens")
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
    # Items hold paths, and a resumed run's images may have moved.
    digest = digest_of(
        [d.hexdigest() for n, d in digests.items() if not n.startswith("media_item")]
    )
    return {"dtypes": dtypes, "tally": vars(total), "digest": digest}


def _encode_all(source: Source, encoder: Encoder, processes: int) -> Iterator[tuple[Corpus, Tally]]:
    """Each chunk's result, in order. Only a few chunks are in memory at a time."""
    kind = encoder.kind_of(source.records())
    pool: Executor
    if processes == 1:
        # The tokenizer has its own threads and frees the GIL, so the next chunk renders meanwhile.
        pool, encode = ThreadPoolExecutor(2), encoder.encode
    else:
        context = multiprocessing.get_context("spawn")
        pool = ProcessPoolExecutor(processes, context, _start_worker, (encoder,))
        encode = _encode_in_worker
    pending: deque[Future[tuple[Corpus, Tally]]] = deque()
    try:
        try:
            for chunk in in_chunks(source.records(), _CHUNK_ROWS):
                pending.append(pool.submit(encode, chunk, kind))
                if len(pending) > 2 * processes:
                    yield pending[0].result()
                    pending.popleft()
        except UserError:
            for earlier in pending:  # the first fault in the file is the one to report
                earlier.result()
            raise
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise UserError(
            "A --dataset_num_proc worker died. It may have run out of memory; and a script that "
            "starts workers needs `if __name__ == '__main__':`. --dataset_num_proc 1 starts none."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


_worker_encoder: Encoder


def _start_worker(encoder: Encoder) -> None:
    global _worker_encoder
    _worker_encoder = encoder


def _encode_in_worker(records: list[Record], kind: str) -> tuple[Corpus, Tally]:
    return _worker_encoder.encode(records, kind)


def _scan_indexed(source: Source, report: Report) -> dict[str, Any]:
    """The tokens stay where they are. Only what takes a pass over them is kept."""
    corpus = read_indexed(source.files[0])
    digest, largest, step = hashlib.sha256(corpus.ends.data), 0, 1 << 24
    with source.files[0].with_suffix(".bin").open("rb") as file:
        while len(tokens := np.fromfile(file, corpus.tokens.dtype, step)):
            if tokens.min() < 0:
                raise ContentError(
                    f"{file.name}: it holds {tokens.min()}, which is not a token id."
                )
            digest.update(tokens.data)
            largest = max(largest, int(tokens.max()))
            report(f"{file.tell() // tokens.itemsize:,} of {len(corpus.tokens):,} tokens")
    tally = Tally(TEXT, largest)
    tally.formats["Megatron .bin/.idx"] = len(corpus.ends)
    return {"tally": vars(tally), "digest": digest.hexdigest()}

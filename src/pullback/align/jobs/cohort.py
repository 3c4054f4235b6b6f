"""Aligning many images onto one. Each has a folder, and a run that was stopped resumes."""

import dataclasses
import functools
import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pullback as pb
from pullback.align.errors import InputError, reading
from pullback.align.images import Image
from pullback.align.io import formats, results
from pullback.align.io.formats import Reading
from pullback.align.io.staging import SUMMARY, prepare_folder, staged
from pullback.align.io.tables import write_table
from pullback.align.jobs import workers
from pullback.align.jobs.pair import Progress, Settings
from pullback.align.jobs.series import align_file

TABLE = "cohort.csv"
COLUMNS = ("moving", "folder", "status", "similarity_before", "similarity_after", "folded_share",
           "seconds", "message")  # fmt: skip
_HEADERS = (".hdr", ".img", ".mhd", ".nhdr")
"""Such a file has the rest of its image beside it."""

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Reference:
    """The fixed image, as any process can find it."""

    path: Path
    reading: Reading
    digest: str

    @functools.lru_cache(1)  # noqa: B019 - Each process reads it once for all its subjects.
    def image(self) -> Image:
        return formats.read_image(self.path, self.reading)


def reference(path: Path, how: Reading) -> Reference:
    return Reference(path, how, digest_of(path))


def digest_of(path: Path) -> str:
    """Of the contents, so that data may be moved or copied between runs."""
    with reading(path):
        files, digest = [path], hashlib.sha256()
        if os.path.isdir(path):
            files = sorted(filter(Path.is_file, path.iterdir()))
        elif path.suffix.lower() in _HEADERS:
            files += sorted(x for x in path.parent.iterdir() if x.name.startswith(f"{path.stem}."))
        for file in files:
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()


def fingerprint(settings: Settings, *digests: str) -> str:
    """Of all that a result depends on, but for the device."""
    files = [path and digest_of(path) for path in settings.inputs()]
    exports = settings.exports and sorted(settings.exports)
    chosen = settings.options, settings.reading, settings.channel, exports, settings.report
    return hashlib.sha256(repr((pb.__version__, chosen, files, digests)).encode()).hexdigest()


def folder_names(paths: Sequence[Path]) -> list[str]:
    """Each file's own name; or where two share one, as much of their paths as differs."""
    whole = [Path(os.path.abspath(path)) for path in paths]
    shared = len(Path(os.path.commonpath([path.parent for path in whole])).parts)
    stems = [formats.stem_of(path) for path in whole]
    for names in (
        stems,
        ["_".join([*path.parts[shared:-1], stem]) for path, stem in zip(whole, stems, strict=True)],
        ["_".join(path.parts[shared:]) for path in whole],
    ):
        if len({name.casefold() for name in names}) == len(names) and all(map(_is_name, names)):
            return names
    twice = next((path for path in whole if whole.count(path) > 1), None)
    raise InputError(f"{twice} is given twice" if twice else "the images' names are too alike")


def _is_name(name: str) -> bool:
    return name not in ("", ".", "..", TABLE, SUMMARY)


def is_ours(out: Path) -> bool:
    """Whether the folder holds a cohort, finished or not."""
    return TABLE in results.read_summary(out).get("files", ())


def align_cohort(
    fixed: Reference,
    paths: Sequence[Path],
    out: Path,
    settings: Settings,
    spread: workers.Map,
    progress: Progress,
    note: Callable[[str], None],
    **more_facts: Any,
) -> list[Row]:
    """It gives the table's rows. A subject that fails has its row, and the rest go on."""
    names, is_resumed = folder_names(paths), is_ours(out)
    settings.mask(settings.fixed_mask, fixed.image())  # What would fail for all fails now.
    inputs = [*settings.inputs(), fixed.path, *paths]
    prepare_folder(out, [TABLE, SUMMARY], force=settings.force or is_resumed, inputs=inputs)
    rows = [
        {"moving": str(path), "folder": f"./{name}", "status": "waiting"}
        for path, name in zip(paths, names, strict=True)
    ]
    summary = {
        "fixed": str(fixed.path),
        **settings.facts(),
        "files": [TABLE, SUMMARY],
        **more_facts,
    }
    if settings.exports is None:  # Each other form is as large as the field.
        settings = dataclasses.replace(settings, exports=frozenset())
    _write(out, summary, rows)
    try:
        work = functools.partial(_subject, fixed, settings, is_resumed)
        for number, found in enumerate(spread(work, paths, [out / name for name in names])):
            rows[number] |= found
            if found["message"]:
                note(f"{paths[number]} ({found['status']}): {found['message']}")
            progress(number + 1, len(rows))
    finally:
        _write(out, summary, rows)
    return rows


def _write(out: Path, summary: dict[str, Any], rows: list[Row]) -> None:
    with staged(out, force=True) as aside:
        write_table(aside / TABLE, [COLUMNS, *([row.get(x) for x in COLUMNS] for row in rows)])
        results.write_summary(summary | {"subjects": len(rows)}, aside / SUMMARY)


def _subject(fixed: Reference, settings: Settings, is_resumed: bool, path: Path, out: Path) -> Row:
    try:
        mark, summary = (
            fingerprint(settings, fixed.digest, digest_of(path)),
            results.read_summary(out),
        )
        is_same = summary.get("fingerprint") == mark
        if summary and not (is_same or settings.force):
            raise InputError(f"{out} has the results of other files or options; pass --force")
        if not (is_same and all((out / name).exists() for name in summary["files"])):
            for left in out.glob(".partial-*"):  # By a process that was killed.
                shutil.rmtree(left, ignore_errors=True)
            force, device = settings.force or is_resumed, workers.own(settings.device)
            settings = dataclasses.replace(settings, force=force, device=device)
            summary = align_file(fixed.image(), path, out, settings, fingerprint=mark)
    except (pb.PullbackError, MemoryError) as error:
        return {"status": "failed", "message": str(error) or "there is not enough memory"}
    numbers = {name: summary.get(name) for name in COLUMNS[3:-1]}
    status = "doubtful" if summary["warnings"] else "done"
    return {"status": status, **numbers, "message": "; ".join(summary["warnings"])}

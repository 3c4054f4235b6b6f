"""No file, however it was made, gets further than a `PullbackError`."""

import collections
import json
import os
import random
import stat
import struct

import msgspec
import onnx
import pytest

import fuzzing
import pullback as pb
from foreign import ELF, CompilingDevice
from mutants import JUNK, LARGE, Mutator, pack, places, redeclare, single
from processes import needs_posix, run_python
from pullback import storage
from pullback.backends import Code, get_device, registry
from pullback.backends.cache import Binary
from pullback.backends.cpu.emit import emit_llvm
from pullback.ops import OPS

pytestmark = pytest.mark.slow

MARK = "marked_text"
FORMATS = {
    "graph": (lambda path: pb.trace(pb.exp, pb.ones(2)).save(path), pb.load_graph),
    "checkpoint": (lambda path: pb.save({"x": pb.ones(2)}, path), pb.load),
}


@pytest.fixture(scope="module")
def sound_graphs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    fuzzing.write_sound_graphs(folder)
    return folder


def assert_no_faults(folder, first, end, devices):
    outcomes = dict(fuzzing.fuzz(folder, first, end, devices))
    assert not {number: text for number, text in outcomes.items() if text.startswith("fault")}
    counts = collections.Counter(text.split()[0] for text in outcomes.values())
    assert counts["ran"] > (end - first) / 3
    assert counts["refused"] > 0


@needs_posix
def test_mutant_graphs_run_within_bounds_or_raise(sound_graphs, device):
    assert_no_faults(sound_graphs, 0, 50 if device == "cpu" else 12, [device])


@needs_posix
def test_mutant_graphs_of_any_size_are_planned_or_raise(sound_graphs):
    assert_no_faults(sound_graphs, 100, 250, ["dry-cpu", "dry-cuda"])


def test_each_text_in_a_graph_file_must_be_a_word_of_ours(sound_graphs, tmp_path):
    """So a graph holds no text of the file's, for a kernel or for anything else."""
    uses = Mutator([path.read_bytes() for path in sound_graphs.glob("*.graph")]).uses
    assert uses.keys() == OPS.keys()
    for name, ((op, types), *_) in uses.items():
        description = single(op, types)
        assert redeclare(description)
        for number, (container, key) in enumerate(places(description["nodes"][-1])):
            old, container[key] = container[key], MARK
            path = tmp_path / f"{name}{number}"
            path.write_bytes(pack(msgspec.msgpack.encode(description)))
            with pytest.raises(pb.PullbackError, match="cannot load the graph"):
                pb.load_graph(path)
            container[key] = old


def test_no_name_reaches_kernel_source(tmp_path, monkeypatch):
    """Of a file, a function, a checkpoint's tensor, or anything in an ONNX model."""
    sources = []
    device = CompilingDevice(
        "spy", get_device("cpu").target, lambda k: sources.append(k) or Code.of(k, Binary("", ELF))
    )
    monkeypatch.setitem(registry._opened, "spy", device)
    path, x = tmp_path / MARK, pb.ones(2, device="spy")

    pb.save({MARK: x}, path)
    weight = pb.load(path, "spy")[MARK]
    typed = [[onnx.helper.make_tensor_value_info(MARK + end, 1, [2])] for end in "xy"]
    node = onnx.helper.make_node("Tanh", [MARK + "x"], [MARK + "y"], MARK, doc_string=MARK)
    proto = onnx.helper.make_model(onnx.helper.make_graph([node], MARK, *typed))
    model = pb.onnx.load(proto, device="spy")

    def marked_text(x):
        return model(x) * weight

    pb.jit(marked_text)(x)
    pb.trace(marked_text, x).save(path)
    pb.jit(pb.load_graph(path, "spy"))(x)
    text = "".join(repr(kernel) + emit_llvm(kernel) for kernel in sources)
    assert "tanh_mul" in text
    assert MARK not in text


def test_a_checkpoint_with_any_header_loads_or_raises(tmp_path):
    pb.save({"a": pb.ones(2), "b": [pb.zeros(0, 3), (1.5, float("inf"))]}, tmp_path / "sound")
    contents, rng = (tmp_path / "sound").read_bytes(), random.Random(0)
    end = 8 + int.from_bytes(contents[:8], "little")
    junk = [x for x in JUNK if not isinstance(x, bytes | msgspec.msgpack.Ext)]
    junk += [*LARGE, 10**400, 1e999, [1] * 70, [0, 2**40, 2**40], "F64", "BOOL", {"float": 10**400}]
    loaded = 0
    for number in range(600):
        header = json.loads(contents[8:end])
        entry = json.loads(header["__metadata__"]["pullback"])
        changes_tree = number % 2
        container, key = rng.choice(list(places(entry["tree"] if changes_tree else header)))
        container[key] = rng.choice(junk)
        if changes_tree:
            arrays = {"a": pb.ones(2).numpy(), "b.0": pb.zeros(0, 3).numpy()}
            entry["crc32"] = storage._checksum(json.loads(json.dumps(entry["tree"])), arrays)
            header["__metadata__"]["pullback"] = json.dumps(entry)
        elif number % 4 and isinstance(header["__metadata__"], dict):
            del header["__metadata__"]
        text, path = json.dumps(header).encode(), tmp_path / str(number)
        path.write_bytes(struct.pack("<Q", len(text)) + text + contents[end:])
        try:
            loaded += pb.load(path) is not None
        except pb.PullbackError:
            continue
    assert 30 < loaded < 300


@needs_posix
@pytest.mark.parametrize("kind", FORMATS)
def test_an_oversized_file_is_refused_unread(kind, tmp_path):
    (save, load), path = FORMATS[kind], tmp_path / "file"
    save(path)
    os.truncate(path, 2**36)  # It takes no room on the disk.
    with pytest.raises(pb.PullbackError, match=r"cannot load .* should have"):
        load(path)
    with pytest.raises(pb.PullbackError, match="end at 2 GiB"):
        pb.onnx.load(path)
    with path.open("r+b") as file:
        file.seek(12 if kind == "graph" else 0)
        file.write(struct.pack("<Q", 2**35))
    with pytest.raises(pb.PullbackError, match=f"cannot load .* {2**35:,}"):
        load(path)
    with pytest.raises(pb.PullbackError, match="cannot load"):
        load("/dev/zero")


@needs_posix
def test_a_file_larger_than_memory_gives_its_size(tmp_path):
    path, size = tmp_path / "file", 2**36
    graph = single({"name": "Leaf", "options": {}}, []) | {"constants": [[0, size]]}
    header = json.dumps({"x": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    for start, load in [
        (pack(msgspec.msgpack.encode(graph)), "load_graph"),
        (struct.pack("<Q", len(header)) + header, "load"),
    ]:
        path.write_bytes(start)
        os.truncate(path, len(start) + size)
        code = f"""
            import resource, pullback as pb
            resource.setrlimit(resource.RLIMIT_AS, ({size // 2},) * 2)
            try:
                pb.{load}({str(path)!r})
            except pb.PullbackError as error:
                print(isinstance(error, MemoryError), *str(error).split()[-2:])
        """
        assert run_python(code) == ["True", f"{len(start) + size:,}", "bytes"]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_bad_path_is_explained(kind, tmp_path):
    for use in FORMATS[kind]:
        for path in (None, 0, "a\0b", tmp_path, tmp_path / "absent" / "file"):
            with pytest.raises(pb.PullbackError, match="cannot"):
                use(path)
    assert not list(tmp_path.iterdir())


@needs_posix
@pytest.mark.parametrize("kind", FORMATS)
def test_saving_again_keeps_a_link_and_the_file_s_permissions(kind, tmp_path):
    (save, load), path, link = FORMATS[kind], tmp_path / "file", tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(path)
    save(link)
    load(path)
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode)) == (True, 0o600)

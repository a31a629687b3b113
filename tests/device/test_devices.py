"""`Loader(device=...)` against the same loader without one."""

import dataclasses
import functools
import os
import pickle
import threading
import time
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_structure
from torchvision.transforms import v2

import stoker
from stoker import image
from stoker.device import mover as devices
from tests.image.samples import encoded, scene

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
FILES = [encoded(scene(20 + i, 30, i)) for i in range(7)]
CROP = image.RandomResizedCrop(8)


def photos():
    return stoker.from_table({"image": FILES, "label": list(range(7)), "name": list("abcdefg")})


def numbers(count=10):
    return stoker.from_table({"x": np.arange(count)})


def epoch(dataset, **options):
    with stoker.Loader(dataset, 3, shuffle=True, executor="threads", **options) as loader:
        return list(loader)


def assert_same(moved, plain):
    for ours, theirs in zip(tree_leaves(moved), tree_leaves(plain), strict=True):
        if isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=0)
        else:
            assert ours == theirs
    assert tree_structure(moved) == tree_structure(plain)


@pytest.fixture
def crossed(monkeypatch):
    """The type of each column of images as the last batch left the host."""
    types, send = {}, devices.Mover.send

    def spy(mover, batch):
        devices._mapped(
            batch, "", lambda name, v: getattr(v, "ndim", 0) == 4 and types.update({name: v.dtype})
        )
        return send(mover, batch)

    monkeypatch.setattr(devices.Mover, "send", spy)
    return types


def normalised(dataset, **options):
    return dataset.map_image(CROP, image.Normalize(), **options)


U8, F32 = torch.uint8, torch.float32
PIPELINES = {
    "float32": (lambda: normalised(photos()), {"image": U8}),
    "float16": (lambda: photos().map_image(CROP, image.ToFloat("float16")), {"image": U8}),
    "bfloat16": (lambda: photos().map_image(CROP, image.Normalize(dtype="bfloat16")), {"image": U8}),
    "grey": (lambda: photos().map_image(CROP, image.Normalize([0.3], [0.7]), mode="L"), {"image": U8}),
    "foreign": (lambda: photos().map_image(CROP, v2.RandomInvert(1), image.Normalize()), {"image": U8}),
    "renamed": (lambda: normalised(photos()).rename({"image": "x"}).take(5).select("x"), {"x": U8}),
    "dropped": (lambda: normalised(photos()).select("label").rename({"label": "image"}), {}),
    "views": (
        lambda: normalised(photos(), output="a").map_image(CROP, image.ToFloat()).with_row_index(),
        {"a": U8, "image": U8},
    ),
    "zip": (
        lambda: stoker.zip({"a": normalised(photos()), "b": photos().map_image(CROP)}),
        {"a.image": U8, "b.image": U8},
    ),
    "concat": (lambda: stoker.concat([normalised(photos())] * 2), {"image": U8}),
    "parts that differ": (
        lambda: stoker.concat([normalised(photos()), photos().map_image(CROP, image.ToFloat())]),
        {"image": F32},
    ),
    "read by map": (
        lambda: normalised(photos()).map(lambda row: {"top": row["image"].max()}, merge=True),
        {"image": F32},
    ),
    "read by map_image": (
        lambda: normalised(photos()).map_image(image.CenterCrop(4), output="part"),
        {"image": F32, "part": F32},
    ),
    "recipe": (
        lambda: photos().map_image(
            CROP, v2.RandAugment(), image.Normalize(), v2.RandomErasing(0.7, value="random")
        ),
        {"image.levels": U8},
    ),
    "Views": (
        lambda: photos().map_image(
            image.Views([CROP, image.ToFloat()], [CROP], [CROP, image.Normalize(), image.RandomErasing()])
        ),
        {"image.0": U8, "image.1": U8, "image.2.levels": U8},
    ),
    "Views that differ": (
        lambda: stoker.concat(
            [photos().map_image(image.Views([CROP, last])) for last in (image.ToFloat(), image.Normalize())]
        ),
        {"image.0": F32},
    ),
    "deep": (
        lambda: functools.reduce(lambda data, _: data.select("image"), range(1100), normalised(photos())),
        {"image": U8},
    ),
    "padded": (lambda: photos().map_image(image.Normalize()).pad("image", axis=1), {"image": F32}),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", PIPELINES)
def test_images_cross_as_levels_unless_a_step_reads_them_and_values_stay_the_same(name, device, crossed):
    make, types = PIPELINES[name]
    moved = epoch(make(), device=device)
    assert_same(moved, epoch(make()))
    assert crossed == types
    assert {leaf.device.type for leaf in tree_leaves(moved) if isinstance(leaf, torch.Tensor)} == {device}


def test_pixels_that_are_floats_already_are_not_scaled_again_even_among_files():
    floats = stoker.from_table({"image": np.random.default_rng(0).random((4, 3, 9, 9), np.float32)})
    mixed = stoker.concat([normalised(floats), normalised(photos().select("image"))])
    torch.testing.assert_close(epoch(mixed, device="cpu"), epoch(mixed))


def test_a_collate_fn_sees_finished_images():
    options = {"collate_fn": lambda rows: [row["image"].sum() for row in rows]}
    assert_same(epoch(normalised(photos()), device="cpu", **options), epoch(normalised(photos()), **options))


Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Holder:
    inner: object


class Graph:
    def to(self, device):
        return f"graph on {device.type}"


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_gpu)])
def test_every_tensor_arrives_in_the_container_that_it_was_in(device):
    table = stoker.from_table({"image": FILES[:2], "ids": [[1], [2, 3]], "more": [{"a": 1.5}, {"a": 2.5}]})
    [batch] = epoch(normalised(table).ragged("ids"), device=device)
    assert isinstance(batch["ids"], stoker.Ragged)
    assert (batch["image"].dtype, batch["more"]["a"].shape) == (F32, (2,))
    assert {tensor.device.type for tensor in tree_leaves(batch)} == {device}

    def collate(rows):
        return Pair(Holder([torch.ones(1), "text"]), OrderedDict(a=(torch.ones(2),), graph=Graph()))

    [(holder, mapping)] = epoch(numbers(2), device=device, collate_fn=collate)
    assert (holder.inner[0].device.type, holder.inner[1]) == (device, "text")
    assert (type(mapping), type(mapping["a"])) == (OrderedDict, tuple)
    assert (mapping["a"][0].device.type, mapping["graph"]) == (device, f"graph on {device}")


def test_float64_on_mps_is_refused_naming_the_column(monkeypatch):
    monkeypatch.setattr(devices, "_usable", torch.device)
    with pytest.raises(stoker.ConfigError, match=r'Column "sale\.price" is float64.*mps.*float32'):
        epoch(stoker.from_table({"sale": [{"price": 1.5}]}), device="mps")


@pytest.mark.parametrize("device", ["gpu", "cuda:99", 1.5])
def test_a_device_that_is_not_there_is_refused(device):
    with pytest.raises(stoker.ConfigError, match=f"device={device!r} cannot be used here"):
        epoch(numbers(), device=device)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_checkpoint_at_any_step_is_that_of_the_batches_delivered(workers):
    def make(**options):
        return stoker.Loader(numbers(), 3, shuffle=True, num_workers=workers, **options)

    moved, plain = make(device="cpu"), make()
    for _ in range(2):
        for ours, theirs in zip(moved, plain, strict=True):
            assert_same(ours, theirs)
            assert moved.state_dict() == plain.state_dict()
            assert moved.report().rows == plain.report().rows
            rest = [pickle.loads(pickle.dumps(moved)), make()]
            for loader in rest:
                loader.load_state_dict(moved.state_dict())
            assert_same(*map(list, rest))


def test_errors_wait_for_their_turn_and_skipped_rows_are_counted_in_theirs():
    failing = numbers().map(lambda row: {"x": row["x"] + 0 // (row["x"] not in (4, 5))})
    seen = []
    with pytest.raises(stoker.DataError, match="row 4"):
        seen.extend(
            batch["x"].tolist() for batch in stoker.Loader(failing, 2, device="cpu", executor="threads")
        )
    assert seen == [[0, 1], [2, 3]]
    loader = stoker.Loader(failing, 2, device="cpu", executor="threads", on_error="skip", max_error_rate=1)
    assert [loader.report().skipped for _ in loader] == [0, 0, 2, 2]


def test_exactly_one_batch_is_sent_ahead_and_on_another_thread(monkeypatch):
    senders, ready, send = [], threading.Semaphore(0), devices.Mover.send

    def spy(mover, batch):
        senders.append(threading.get_ident())
        ready.release()
        return send(mover, batch)

    monkeypatch.setattr(devices.Mover, "send", spy)
    before = set(threading.enumerate())
    for _ in stoker.Loader(numbers(100), 2, device="cpu"):
        assert ready.acquire(timeout=30)
        assert ready.acquire(timeout=30)
        assert not ready.acquire(timeout=0.05)
        break
    assert threading.get_ident() not in senders
    assert set(threading.enumerate()) <= before


def test_a_late_batch_neither_holds_back_the_one_before_nor_times_out_while_the_loop_is_busy():
    released = threading.Event()
    held = numbers(2).map(lambda row: row if row["x"] == 0 or released.wait(30) else None)
    seen = []
    for batch in stoker.Loader(held, 1, device="cpu", executor="threads", timeout=1):
        seen += batch["x"].tolist()
        if not released.is_set():
            time.sleep(1.4)
            released.set()
    assert seen == [0, 1]


def test_a_hang_still_times_out_and_closing_ends_the_loop():
    released = threading.Event()
    held = numbers(4).map(lambda row: row if released.wait(30) else None)
    with pytest.raises(stoker.WorkerError, match="No batch has come"):
        epoch(held, device="cpu", timeout=0.05)
    released.set()
    loader = stoker.Loader(numbers(), 2, device="cpu")
    batches = iter(loader)
    next(batches)
    loader.close()
    with pytest.raises(stoker.ConfigError, match="closed"):
        next(batches)


@needs_gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_dropped_batches_are_not_overwritten_under_a_slow_consumer(own_stream):
    rows = np.arange(64, dtype=np.float32).repeat(1 << 18).reshape(64, -1)
    sums = []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in stoker.Loader(stoker.from_table({"x": rows}), 2, device="cuda"):
            torch.cuda._sleep(20_000_000)
            sums.append(batch["x"].double().mean(1))
        assert torch.cat(sums).tolist() == list(range(64))


def test_two_loaders_on_one_device_send_one_at_a_time(monkeypatch):
    sending, most, send = [], [], devices.Mover._send

    def slowly(*arguments):
        sending.append(1)
        time.sleep(0.002)
        most.append(len(sending))
        sending.pop()
        return send(*arguments)

    monkeypatch.setattr(devices.Mover, "_send", slowly)
    loaders = [stoker.Loader(numbers(40), 2, device="cpu") for _ in range(2)]
    assert [torch.equal(one["x"], other["x"]) for one, other in zip(*loaders, strict=True)] == [True] * 20
    assert max(most) == 1


ODD_TENSORS = {
    "expanded": lambda: torch.arange(3).expand(4, 3),
    "channels last": lambda: torch.rand(2, 3, 4, 5).bfloat16().contiguous(memory_format=torch.channels_last),
    "strided": lambda: (torch.rand(6, 6) > 0.5)[::2, 1::3],
    "conjugate": lambda: torch.rand(3, dtype=torch.complex128).conj(),
    "scalar": lambda: torch.tensor(1.5),
    "empty": lambda: torch.empty(0, 3),
}


@pytest.fixture
def pageable(monkeypatch):
    """Memory cannot be pinned without a GPU, so ordinary memory stands in for it there."""
    if not torch.cuda.is_available():
        empty_like = torch.empty_like
        monkeypatch.setattr(torch, "empty_like", lambda tensor, pin_memory: empty_like(tensor))


@pytest.mark.usefixtures("pageable")
@pytest.mark.parametrize("kind", ODD_TENSORS)
def test_pinning_copies_a_tensor_of_any_layout(kind):
    tensor = ODD_TENSORS[kind]()
    pinned = devices._pinned(tensor)
    torch.testing.assert_close(pinned, tensor, rtol=0, atol=0)
    assert pinned.stride() == tensor.clone().stride()


@pytest.mark.usefixtures("pageable")
@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs Linux")
def test_pinning_starts_no_thread():
    tensor = torch.zeros(1 << 22)

    def new_threads():
        before = set(os.listdir("/proc/self/task"))
        devices._pinned(tensor)
        return set(os.listdir("/proc/self/task")) - before

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(new_threads).result() == set()


@needs_gpu
def test_an_expanded_tensor_arrives():
    (batch,) = epoch(numbers(3), device="cuda", collate_fn=lambda rows: torch.arange(2).expand(len(rows), 2))
    assert batch.is_cuda
    assert batch.tolist() == [[0, 1]] * 3


@needs_gpu
def test_a_graph_can_be_captured_inside_the_loop():
    graph, total = None, torch.zeros((), dtype=torch.int64, device="cuda")
    static = torch.zeros(2, dtype=torch.int64, device="cuda")
    for batch in stoker.Loader(numbers(40), 2, device="cuda"):
        static.copy_(batch["x"])
        if graph is None:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                total += static.sum()
        graph.replay()
    assert total.item() == sum(range(40))

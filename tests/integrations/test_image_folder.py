"""`stoker.DataLoader` against torch's, on torchvision's `ImageFolder`."""

import functools
import gc
import os
import random
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torch.utils import data
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder, folder
from torchvision.transforms import v2

import stoker
from stoker.integrations.image_folder import SampleFiles
from tests.image.samples import encoded, exif_with, scene

LEVEL = 1.01 / 255
SMALL = v1.Compose([v1.Resize((12, 16)), v1.ToTensor()])
RANDOM = v1.Compose([v1.RandomResizedCrop(16), v1.RandomHorizontalFlip(), v1.ToTensor()])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A class for each file, so that a label tells which row came."""
    root = tmp_path_factory.mktemp("photos")
    files = [("jpg", encoded(scene(20 + i, 30 - i, i))) for i in range(9)]
    files += [
        ("jpg", encoded(scene(20, 30), exif=exif_with(6))),
        ("png", encoded(Image.fromarray(scene(20, 30)).convert("P"), "PNG")),
        ("png", encoded(scene(20, 30)[..., 0].astype(np.uint16) * 2, "PNG")),
        ("jpg", encoded(Image.fromarray(scene(20, 30)).convert("CMYK"))),
    ]
    for number, (suffix, content) in enumerate(files):
        (root / f"{number:02}").mkdir()
        (root / f"{number:02}" / f"é.{suffix}").write_bytes(content)
    return root


@pytest.fixture
def opened(monkeypatch):
    """The files that torchvision's own code opens in this process."""
    files, original = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file: files.append(file) or original(file))
    return files


def assert_alike(ours, theirs, tolerance=LEVEL):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        loose = tolerance if ours.ndim > 2 else 0
        torch.testing.assert_close(ours, theirs, atol=loose, rtol=0)
    elif isinstance(ours, Image.Image):
        assert (ours.mode, ours.size, ours.tobytes()) == (theirs.mode, theirs.size, theirs.tobytes())
    elif isinstance(ours, list | tuple):
        for mine, other in zip(ours, theirs, strict=True):
            assert_alike(mine, other, tolerance)
    else:
        assert ours == theirs


def both(dataset, opened, **options):
    """An epoch of each loader, and whether ours left the files to the kernel."""
    torch.manual_seed(1)
    ours = list(stoker.DataLoader(dataset, **options))
    native = not opened
    torch.manual_seed(1)
    return ours, list(data.DataLoader(dataset, **options)), native


@pytest.mark.parametrize(
    ("steps", "tolerance"),
    [
        ([v1.Resize(18), v1.CenterCrop(16), v1.ToTensor(), v1.Normalize([0.4] * 3, [0.5] * 3)], 2 * LEVEL),
        ([v2.ToImage(), v2.Resize((9, 9)), v2.ToDtype(torch.float32, scale=True)], LEVEL),
        ([v1.CenterCrop(24), v1.RandomHorizontalFlip(1), v1.PILToTensor()], 1),
    ],
)
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 5, "shuffle": True},
        {"batch_size": None},
        {"batch_sampler": [[12, -1, 0], torch.tensor([3]), np.array([9, 11])]},
        {"batch_size": 4, "collate_fn": tuple, "drop_last": True},
    ],
)
def test_the_kernel_gives_torchs_batches(root, opened, steps, tolerance, options):
    ours, theirs, native = both(ImageFolder(root, v1.Compose(steps)), opened, **options)
    assert native
    assert_alike(ours, theirs, tolerance)


def test_subsets_edited_samples_and_target_transforms_are_honoured(root, opened):
    photos = ImageFolder(root, SMALL, target_transform=lambda label: f"class {label}")
    photos.samples = [(root / path, -label) for path, label in reversed(photos.samples[2:])]
    part = data.Subset(data.Subset(photos, torch.tensor([8, 1, 5, -1, 3])), [4, 0, 3, 3])
    ours, theirs, native = both(part, opened, batch_size=3)
    assert native
    assert_alike(ours, theirs)


def test_edits_between_epochs_count(root):
    photos = ImageFolder(root, SMALL)
    loader = stoker.DataLoader(photos, 20)
    assert next(iter(loader))[0].shape == (13, 3, 12, 16)
    del photos.samples[4:]
    photos.transform = RANDOM
    assert next(iter(loader))[0].shape == (4, 3, 16, 16)


def test_images_of_different_sizes_reach_a_collate_fn_and_fail_without_one(root, opened):
    photos = ImageFolder(root, v1.ToTensor())
    ours, theirs, native = both(photos, opened, batch_size=6, collate_fn=list)
    assert native
    assert_alike(ours, theirs)
    with pytest.raises(RuntimeError, match="equal size"):
        list(stoker.DataLoader(photos, 6))


def noisy(label):
    random.random(), np.random.rand(), torch.rand(())
    return label


SAMPLERS = [
    lambda n, g: {"shuffle": True},
    lambda n, g: {"sampler": data.RandomSampler(range(n), True, 70, g)},
    lambda n, g: {"sampler": data.RandomSampler(range(n), False, 20, g)},
    lambda n, g: {"sampler": data.WeightedRandomSampler(range(n), 9, generator=g)},
    lambda n, g: {"sampler": data.SubsetRandomSampler(range(3, n), g)},
    lambda n, g: {"sampler": data.DistributedSampler(range(n), 2, 1)},
]


def history(kind, dataset, sampler, own_generator, stop, **options):
    """The order of three epochs, of which the second is cut short, with the caller's draws in between."""
    torch.manual_seed(5), random.seed(5), np.random.seed(5)
    generator = torch.Generator().manual_seed(6) if own_generator else None
    loader = kind(dataset, generator=generator, **SAMPLERS[sampler](len(dataset), generator), **options)
    seen = []
    for steps in (100, stop, 100):
        for _, (_, labels) in zip(range(steps), loader, strict=False):
            seen += [labels.tolist(), torch.rand((), generator=generator).item()]
    return seen, torch.rand(()).item(), random.random(), np.random.rand()


@given(st.integers(0, len(SAMPLERS) - 1), st.booleans(), st.integers(0, 7), st.integers(2, 7), st.booleans())
def test_order_and_generators_are_torchs(root, sampler, own_generator, stop, batch_size, drop_last):
    run = functools.partial(history, batch_size=batch_size, drop_last=drop_last)
    ours = run(stoker.DataLoader, ImageFolder(root, SMALL), sampler, own_generator, stop)
    assert ours == run(data.DataLoader, [(0, label) for label in range(13)], sampler, own_generator, stop)


@pytest.mark.parametrize(("sampler", "persistent"), [(0, False), (0, True), (1, False)])
def test_with_workers_order_is_torchs_whatever_transforms_draw(root, sampler, persistent):
    options = {"num_workers": 1, "persistent_workers": persistent}
    ours, theirs = (
        history(kind, ImageFolder(root, RANDOM, noisy), sampler, bool(sampler), 2, batch_size=4, **options)
        for kind in (stoker.DataLoader, data.DataLoader)
    )
    assert ours == theirs


@pytest.mark.parametrize(("workers", "ahead"), [(0, 0), (2, 4)])
def test_a_users_sampler_is_asked_no_earlier_than_torch_asks(root, workers, ahead):
    asked = []

    def endless():
        batch = [0, 0]
        while True:
            asked.append(threading.get_ident())
            batch[:] = [len(asked) % 13] * 2
            yield batch

    batches = iter(stoker.DataLoader(ImageFolder(root, SMALL), batch_sampler=endless(), num_workers=workers))
    for step in range(1, 6):
        assert next(batches)[1].tolist() == [step, step]
        assert asked == [threading.get_ident()] * (step + ahead)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1, "persistent_workers": True}, {"num_workers": 1, "worker_init_fn": abs}]
)
def test_draws_follow_the_seed_and_differ_between_epochs_and_repeats(root, options):
    def crops(seed):
        torch.manual_seed(seed)
        loader = stoker.DataLoader(ImageFolder(root, RANDOM), 2, sampler=[0] * 4, **options)
        return [image.numpy().tobytes() for _ in range(2) for images, _ in loader for image in images]

    first = crops(0)
    assert first == crops(0)
    assert len({*first, *crops(1)}) == 16


def test_a_worker_init_fn_gets_torchs_workers_with_the_kernel_inside(root):
    def relabel(worker):
        Image.open = None
        data.get_worker_info().dataset.dataset.target_transform = lambda label: (label, worker, os.getpid())

    photos = data.Subset(ImageFolder(root, SMALL), [7, 11, 2, 9])
    loader = stoker.DataLoader(photos, 2, num_workers=2, worker_init_fn=relabel)
    images, (labels, workers, pids) = data.default_collate(list(loader))
    assert (labels.tolist(), workers.tolist()) == ([[7, 11], [2, 9]], [[0, 0], [1, 1]])
    assert os.getpid() not in pids
    assert_alike(images.flatten(0, 1), torch.stack([image for image, _ in photos]))
    assert loader.worker_init_fn is relabel


def test_with_workers_a_collate_fn_runs_in_them_on_the_kernels_images(root, opened):
    def collate(items):
        return data.default_collate(items), data.get_worker_info().id, len(opened)

    ours, theirs, _ = both(ImageFolder(root, SMALL), opened, batch_size=7, num_workers=2, collate_fn=collate)
    assert_alike([batch[:2] for batch in ours], [batch[:2] for batch in theirs])
    assert [batch[2] for batch in ours + theirs] == [0, 0, 7, 6]


class Inverted(ImageFolder):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return 1 - image, label


class Filtered(ImageFolder):
    def find_classes(self, directory):
        names = super().find_classes(directory)[0][::2]
        return names, {name: -at for at, name in enumerate(names)}


def timm_folder(root, transform):
    return pytest.importorskip("timm.data").ImageDataset(str(root), transform=transform)


@pytest.mark.parametrize(
    "make",
    [
        lambda root: Filtered(root, SMALL),
        lambda root: timm_folder(root, SMALL),
        lambda root: data.Subset(Filtered(root, SMALL) + timm_folder(root, SMALL), [19, 0, -1, 6, 7, -14]),
    ],
)
def test_subclasses_timms_folder_and_concatenations_are_read_on_threads(root, opened, make):
    ours, theirs, native = both(make(root), opened, batch_size=4)
    assert native
    assert_alike(ours, theirs)
    assert "Stoker's threads" in stoker.DataLoader(make(root), num_workers=2).explain()


@pytest.mark.parametrize(
    "make",
    [
        lambda root: Inverted(root, SMALL),
        lambda root: ImageFolder(root, v1.Compose([SMALL, torch.neg])),
        lambda root: ImageFolder(
            root, v1.Compose([v1.CenterCrop(8), lambda photo: (photo.mode, photo.size)])
        ),
        lambda root: ImageFolder(root, v1.CenterCrop(8)),
        lambda root: ImageFolder(root, v2.Compose([v2.CenterCrop(8), v2.ToDtype(torch.float32, True)])),
        lambda root: timm_folder(root, v1.Compose([SMALL, torch.neg])),
        lambda root: (
            ImageFolder(root, SMALL) + ImageFolder(root, v1.Compose([v1.CenterCrop(8), v1.ToTensor()]))
        ),
    ],
)
def test_with_code_of_the_users_after_it_the_kernel_still_decodes(root, opened, make):
    ours, theirs, native = both(make(root), opened, batch_size=5, collate_fn=list)
    assert native
    assert_alike(ours, theirs)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "worker_init_fn": abs}])
def test_timm_still_takes_the_next_file_for_a_damaged_one(root, tmp_path, options):
    (tmp_path / "cut").write_bytes(encoded(scene(90, 90))[:-900])
    photos = timm_folder(root, SMALL)
    photos.reader.samples[3] = (str(tmp_path / "cut"), 3)
    ours, theirs = (list(kind(photos, 5, **options)) for kind in (stoker.DataLoader, data.DataLoader))
    assert ours[0][1].tolist() == [0, 1, 2, 4, 4]
    assert_alike(ours, theirs)


def hooked():
    resize = v1.Resize((8, 8))
    resize.register_forward_hook(lambda module, given, image: image.rotate(90))
    return resize


def replaced():
    resize = v1.Resize((8, 8))
    resize.forward = lambda image: image.resize((5, 5))
    return resize


@pytest.mark.parametrize(
    "make",
    [
        lambda root: ImageFolder(root, SMALL, loader=lambda path: Image.open(path).convert("L")),
        lambda root: ImageFolder(root, v1.Compose([hooked(), v1.ToTensor()])),
        lambda root: ImageFolder(root, v1.Compose([replaced(), v1.ToTensor()])),
        lambda root: ImageFolder(root, v1.Compose([ImageOps.mirror, v1.ToTensor()])),
        lambda root: ImageFolder(root),
    ],
)
def test_a_loader_or_first_step_that_is_the_users_own_runs_as_written(root, opened, make):
    ours, theirs, native = both(make(root), opened, batch_size=5, collate_fn=list)
    assert not native
    assert_alike(ours, theirs, 1e-6)


def test_a_patched_torchvision_and_native_false_run_as_written(root, opened, monkeypatch):
    list(stoker.DataLoader(ImageFolder(root, SMALL), 5, native=False))
    assert len(opened) == 13
    original = folder.pil_loader
    monkeypatch.setattr(
        folder, "pil_loader", functools.wraps(original)(lambda path: original(path).rotate(9))
    )
    ours, theirs, _ = both(ImageFolder(root, SMALL), opened, batch_size=5)
    assert_alike(ours, theirs)


def outcomes(loader):
    batches, seen = iter(loader), []
    for _ in range(len(loader)):
        try:
            seen.append(next(batches)[1].tolist())
        except Exception as error:
            seen.append(type(error))
    return seen


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "worker_init_fn": abs}])
def test_bad_rows_raise_torchs_exceptions_in_their_turn(root, tmp_path, options):
    photos = ImageFolder(root, SMALL)
    (tmp_path / "cut").write_bytes(encoded(scene(90, 90))[:-900])
    (tmp_path / "page").write_bytes(b"<html>")
    for row, name in enumerate(["cut", "page", "absent", "."]):
        photos.samples[row] = (str(tmp_path / name), 0)
    photos.samples[4] = (None, 0)
    sampler = [[5, 0], [6], [1], [2, 7], [3], [4], [13], ["a"], [], [8, 9]]
    ours = outcomes(stoker.DataLoader(photos, batch_sampler=sampler, **options))
    assert ours == outcomes(data.DataLoader(photos, batch_sampler=sampler, **options))
    assert ours[:2] + ours[-1:] == [OSError, [6], [8, 9]]


def test_what_torch_refuses_is_refused(root):
    with pytest.raises(TypeError, match="Tensor"):
        list(stoker.DataLoader(ImageFolder(root, v1.Normalize([0.5], [0.5]))))
    with pytest.raises(AssertionError):
        iter(stoker.DataLoader(ImageFolder(root, SMALL), timeout=1))


def test_a_stalled_read_times_out_as_in_torch(root, monkeypatch):
    released, read = threading.Event(), SampleFiles.read
    monkeypatch.setattr(SampleFiles, "read", lambda *given: released.wait() and read(*given))
    batches = iter(stoker.DataLoader(ImageFolder(root, SMALL), 4, num_workers=1, timeout=0.05))
    with pytest.raises(RuntimeError, match=r"DataLoader timed out after 0\.05 seconds"):
        next(batches)
    released.set()


def test_kept_batches_stay_as_they_were_and_a_break_leaves_no_thread(root):
    gc.collect()
    before = set(threading.enumerate())
    loader = stoker.DataLoader(ImageFolder(root, v1.Compose([v1.Resize((128, 128)), v1.ToTensor()])), 1)
    kept = [(images.numpy(), images.numpy().copy()) for images, _ in loader]
    for _ in loader:
        break
    assert all(np.array_equal(*pair) for pair in kept)
    assert set(threading.enumerate()) <= before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_pin_memory_pins_images_and_labels(root):
    batch = next(iter(stoker.DataLoader(ImageFolder(root, SMALL), 4, pin_memory=True)))
    assert all(tensor.is_pinned() for tensor in batch)


@pytest.mark.parametrize("native", [True, False])
def test_lightning_rebuilds_it_with_a_new_sampler(root, opened, native):
    utilities = pytest.importorskip("lightning.pytorch.utilities.data")
    photos = ImageFolder(root, SMALL)
    # Lightning records the arguments of a loader made in one of its hooks, and reads attributes otherwise.
    with pytest.importorskip("lightning.fabric.utilities.data")._replace_dunder_methods(
        data.DataLoader, "dataset"
    ):
        recorded = stoker.DataLoader(photos, 4, shuffle=True, native=native)
    for loader in (recorded, stoker.DataLoader(photos, 4, True, native=native)):
        rebuilt = utilities._update_dataloader(loader, data.DistributedSampler(photos, 2, 1, shuffle=False))
        assert [labels.tolist() for _, labels in rebuilt] == [[1, 3, 5, 7], [9, 11, 0]]
        assert type(rebuilt) is stoker.DataLoader
        assert bool(opened) != native


def test_accelerate_shards_it_as_it_does_torchs(root):
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader
    ours, theirs = (
        list(prepare(kind(ImageFolder(root, SMALL), 3), num_processes=2, process_index=1))
        for kind in (stoker.DataLoader, data.DataLoader)
    )
    assert_alike(ours, theirs)

"""`stoker.DataLoader` against torch's, on dataset classes as people write them."""

import contextlib
import copy
import functools
import pickle
import random
import types
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils import data
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import FakeData, ImageFolder
from torchvision.transforms import v2

import stoker
from tests.image.samples import encoded, scene

PHOTOS = [Image.fromarray(scene(24 + row, 36 - row, row)) for row in range(6)]
WORKERS = pytest.mark.parametrize("workers", [0, 1])


def small(*more):
    return v1.Compose([v1.Resize((12, 16)), *more, v1.ToTensor()])


def crops():
    return v1.Compose(
        [v1.RandomResizedCrop(12, interpolation=0), v1.RandomHorizontalFlip(), v1.PILToTensor()]
    )


@pytest.fixture
def resizes(monkeypatch):
    """Counts Pillow's resizes of the photos, in this process and in those forked from it."""
    count, original = torch.zeros((), dtype=torch.int64).share_memory_(), Image.Image.resize

    def resize(image, *given, **options):
        count.add_(image.getbbox() is not None)
        return original(image, *given, **options)

    monkeypatch.setattr(Image.Image, "resize", resize)
    return count


class Photos(data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return len(PHOTOS)

    def __getitem__(self, index):
        return {"image": self.transform(PHOTOS[index]), "row": index}


class Wrapper:
    """It is no subclass of torch's `Dataset`, which torch does not ask for."""

    def __init__(self, inner):
        self.parts = {"inner": inner}

    def __len__(self):
        return len(self.parts["inner"])

    def __getitem__(self, index):
        return self.parts["inner"][index], -index


class MultiCrop:
    def __init__(self):
        self.large, self.small = small(ImageOps.invert), [small(v1.CenterCrop(6))] * 2

    def __call__(self, photo):
        return [self.large(photo), *(view(photo) for view in self.small)]


class TwoViews(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.view = v2.Compose([v2.Resize((9, 9)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])

    def forward(self, photo):
        return self.view(photo), 1 - self.view(photo)


class FromArrays(Photos):
    def __getitem__(self, index):
        return self.transform(np.asarray(PHOTOS[index]))


def epoch(kind, dataset, **options):
    torch.manual_seed(0)
    return list(kind(dataset, 4, **options))


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2.01 / 255, rtol=0)


@WORKERS
@pytest.mark.parametrize(
    "make",
    [
        lambda: Photos(small()),
        lambda: Photos(small(ImageOps.invert, v1.Resize(8))),
        lambda: data.Subset(Photos(small()) + Photos(small(ImageOps.flip)), [11, 0, 7]),
        lambda: data.StackDataset(Wrapper(Photos(small())), Photos(small())),
        lambda: Photos(MultiCrop()),
        lambda: Photos(v1.Compose([v1.Resize(20), TwoViews()])),
        lambda: FromArrays(v1.Compose([v1.ToPILImage(), small()])),
        lambda: FakeData(3, (3, 20, 20), transform=small()),
    ],
)
def test_transforms_in_any_dataset_run_on_the_kernel_and_give_torchs_batches(make, workers, resizes):
    dataset = make()
    before = pickle.dumps(dataset)
    ours = epoch(stoker.DataLoader, dataset, num_workers=workers)
    assert resizes == 0
    assert pickle.dumps(dataset) == before
    assert_close(ours, epoch(data.DataLoader, dataset))
    assert resizes > 0


def test_spawned_workers_get_the_kernel_too():
    dataset = FakeData(4, (3, 20, 20), transform=crops())
    [(ours, _)] = epoch(stoker.DataLoader, dataset, num_workers=1, multiprocessing_context="spawn")
    # FakeData seeds torch for each row and then restores it, which is no reason to give up the kernel.
    [(forked, _)] = epoch(stoker.DataLoader, dataset, num_workers=1)
    assert ours.equal(forked)
    assert not ours.equal(epoch(data.DataLoader, dataset, num_workers=1)[0][0])


@pytest.mark.parametrize(
    "inputs",
    [
        (PHOTOS[0].convert("L"),),
        (PHOTOS[0].convert("RGBA"),),
        (PHOTOS[0].convert("HSV"),),
        (v1.ToTensor()(PHOTOS[0]),),
        (tv_tensors.Mask(v1.PILToTensor()(PHOTOS[0])),),
        (PHOTOS[0], tv_tensors.Mask(np.array(PHOTOS[0])[..., 0])),
        ({"image": PHOTOS[0], "label": 3},),
    ],
)
def test_anything_but_one_rgb_image_gets_exactly_the_original(inputs):
    class Calls(Photos):
        def __getitem__(self, index):
            return self.transform(*inputs)

    dataset = Calls(v2.Compose([v2.RandomResizedCrop(9), v2.ToImage()]))
    torch.testing.assert_close(epoch(stoker.DataLoader, dataset), epoch(data.DataLoader, dataset))


@pytest.mark.parametrize("kind", [torch.Tensor, tv_tensors.Image])
def test_a_tensor_keeps_its_class(kind):
    class Tensors(Photos):
        def __getitem__(self, index):
            return self.transform(v1.PILToTensor()(PHOTOS[index]).as_subclass(kind))

    dataset = Tensors(v2.Compose([v2.Resize((9, 9)), v2.ToDtype(torch.float32, scale=True)]))
    ours, theirs = (
        epoch(loader, dataset, collate_fn=list) for loader in (stoker.DataLoader, data.DataLoader)
    )
    assert type(ours[0][0]) is kind
    assert_close(ours, theirs)
    assert "Python" not in stoker.DataLoader(dataset).explain()


def fix_draws(number):
    random.seed(number), torch.manual_seed(number)


class Seeded(Photos):
    """The common way to give a mask its image's crop."""

    def __getitem__(self, index):
        number, pair = random.getrandbits(30), []
        for photo in (PHOTOS[index], PHOTOS[index].getchannel(0)):
            self.prepare(number)
            pair.append(self.transform(photo))
        return pair

    def prepare(self, number):
        fix_draws(number)


class Hidden(Seeded):
    def prepare(self, number):
        eval("fix_draws(number)")


class Rewound(Photos):
    def __getitem__(self, index):
        state, image = torch.get_rng_state(), self.transform(PHOTOS[index])
        torch.set_rng_state(state)
        return image, self.transform(PHOTOS[index].getchannel(0))


@WORKERS
@pytest.mark.parametrize("kind", [Seeded, Hidden, Rewound])
def test_a_mask_that_repeats_its_images_draws_stays_aligned(kind, workers):
    loader = stoker.DataLoader(data.Subset(kind(crops()), range(6)), 3, num_workers=workers)
    assert [images[:, :1].equal(masks) for images, masks in loader] == [True, True]
    assert kind is Hidden or f"{kind.__name__} seeds or rewinds" in loader.explain()


@WORKERS
def test_a_wrapper_that_rewinds_the_generator_keeps_its_parts_draws(workers):
    class Pairs(Wrapper):
        def __getitem__(self, index):
            with torch.random.fork_rng(devices=[]):
                image = self.parts["inner"][index]["image"]
            return image, self.parts["inner"].transform(PHOTOS[index].getchannel(0))

    [(images, masks)] = stoker.DataLoader(Pairs(Photos(crops())), 6, num_workers=workers)
    assert images[:, :1].equal(masks)


class Rewinder:
    def __init__(self):
        self.state = None

    def save(self):
        self.state = torch.get_rng_state()

    def restore(self):
        torch.set_rng_state(self.state)


class SameDraws:
    def __enter__(self):
        self.state = torch.get_rng_state()

    def __exit__(self, *error):
        torch.set_rng_state(self.state)


class WithHelper(Photos):
    helper = Rewinder()

    def __getitem__(self, index):
        self.helper.save()
        image = self.transform(PHOTOS[index])
        self.helper.restore()
        return image, self.transform(PHOTOS[index].getchannel(0))


class WithBlock(Photos):
    def __getitem__(self, index):
        with SameDraws():
            image = self.transform(PHOTOS[index])
        return image, self.transform(PHOTOS[index].getchannel(0))


@WORKERS
@pytest.mark.parametrize("kind", [WithHelper, WithBlock])
def test_a_mask_stays_aligned_when_a_helper_rewinds_the_generator(kind, workers):
    [(images, masks)] = stoker.DataLoader(kind(crops()), 6, num_workers=workers)
    assert images[:, :1].equal(masks)


class Slotted:
    __slots__ = ("inner", "unset")

    def __init__(self, inner):
        self.inner = inner


class RewindsWhenMade:
    def __init__(self, state):
        torch.set_rng_state(state)


@contextlib.contextmanager
def same_draws():
    with SameDraws():
        yield


def imports_its_helper(state):
    from tests.integrations.test_own_datasets import RewindsWhenMade as Imported

    Imported(state)


def explained(helper, use):
    class Uses(Photos):
        def __getitem__(self, index):
            use(self.helper)
            return super().__getitem__(index)

    dataset = Uses(crops())
    dataset.helper = helper
    return stoker.DataLoader(dataset).explain()


ROUTES_TO_A_REWIND = {
    "containers": ({"all": [Rewinder()]}, lambda it: it["all"][0].restore()),
    "namespace": (types.SimpleNamespace(inner=Rewinder()), lambda it: it.inner.restore()),
    "slots": (Slotted(Rewinder()), lambda it: it.inner.restore() or it.unset),
    "bound method": (Rewinder().restore, lambda it: it()),
    "alias": (torch.set_rng_state, lambda it: it(None)),
    "alias of a method": (torch.default_generator.set_state, lambda it: it(None)),
    "alias of NumPy's": (np.random.set_state, lambda it: it(None)),
    "partial": (functools.partial(lambda it: it.restore(), Rewinder()), lambda it: it()),
    "default": (None, lambda it, rewind=Rewinder.restore: rewind(it)),
    "constructor": (None, lambda it: RewindsWhenMade(it)),
    "import": (None, types.FunctionType(imports_its_helper.__code__, {})),
    "decorator": (same_draws()(lambda: None), lambda it: it()),
    "torch's decorator": (torch.random.fork_rng([])(lambda: None), lambda it: it()),
    "step": (v1.Compose([v1.Lambda(Rewinder.restore)]), lambda it: it(None)),
    "submodule": (torch.nn.Sequential(v2.Lambda(Rewinder.restore)), lambda it: it(None)),
}


@pytest.mark.parametrize("route", ROUTES_TO_A_REWIND)
def test_a_rewind_is_found_however_the_code_reaches_it(route):
    assert "Uses seeds or rewinds" in explained(*ROUTES_TO_A_REWIND[route])


class SeededOnce(Slotted):
    def __init__(self, seed):
        super().__init__(random.Random(seed).random())


@pytest.mark.parametrize(
    ("helper", "use"),
    [
        (Rewinder(), lambda it: it.save()),
        (SeededOnce(0), lambda it: Slotted(it.inner)),
        (pd.DataFrame({"label": [0]}), lambda it: it.iloc[0]["label"]),
        ([{"boxes": [Slotted(n)] * 9} for n in range(999)], lambda it: it[0]["boxes"][0].inner),
    ],
)
def test_helpers_that_do_not_rewind_keep_the_kernel(helper, use):
    assert explained(helper, use).startswith("Uses is read in the loop's thread")


def test_a_dataset_that_cannot_be_looked_into_runs_as_written():
    dataset = Photos(small())
    dataset.gone = weakref.proxy(Photos(None))
    assert_close(epoch(stoker.DataLoader, dataset), epoch(data.DataLoader, dataset))
    assert "ReferenceError" in stoker.DataLoader(dataset).explain()


class MultiScale(Photos):
    def __init__(self):
        self.resize = v1.Resize((4, 4))
        self.transform = v1.Compose([self.resize, v1.ToTensor()])

    def __getitem__(self, index):
        assert isinstance(self.transform, v1.Compose)
        assert self.transform.transforms[0] is self.resize
        assert len(copy.deepcopy(self.transform).transforms) == 2
        self.resize.size = (4 + index // 2,) * 2
        return super().__getitem__(index)


@WORKERS
def test_a_dataset_may_look_into_its_transform_and_edit_it(workers):
    loader = stoker.DataLoader(MultiScale(), 2, num_workers=workers)
    assert [batch["image"].shape[-1] for batch in loader] == [4, 5, 6]


def test_without_workers_the_script_and_the_dataset_see_each_others_assignments():
    class Counts(Photos):
        fetched = offset = 0

        def __getitem__(self, index):
            self.fetched += 1
            return self.transform(PHOTOS[index]), index + self.offset

    dataset = Counts(transform := small())
    batches = iter(stoker.DataLoader(dataset, 2))
    next(batches)
    assert vars(dataset) == {"transform": transform, "fetched": 2}
    dataset.offset = 100
    assert next(batches)[1].tolist() == [102, 103]
    dataset.transform = crops()
    assert next(batches)[0].shape == (2, 3, 12, 12)
    assert dataset.fetched == 6


def test_a_class_that_a_copy_would_harm_is_not_copied():
    closed = []

    class Closes(Photos):
        def __del__(self):
            closed.append(True)

    class Remembers(Photos):
        @functools.cache  # noqa: B019
        def __getitem__(self, index):
            return super().__getitem__(index)

    dataset = Closes(small())
    assert len(epoch(stoker.DataLoader, dataset)) == 2
    assert not closed
    assert "Set num_workers" in stoker.DataLoader(dataset).explain()
    loader = stoker.DataLoader(Remembers(crops()), 6)
    assert next(iter(loader))["image"].equal(next(iter(loader))["image"])


def test_a_subclass_that_calls_the_loader_itself_gets_a_pil_image(tmp_path, resizes):
    class Sized(ImageFolder):
        def __getitem__(self, index):
            photo = self.loader(self.samples[index][0])
            return self.transform(photo), photo.size

    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "0.jpg").write_bytes(encoded(PHOTOS[0]))
    ours = epoch(stoker.DataLoader, Sized(tmp_path, small()))
    assert resizes == 0
    assert_close(ours, epoch(data.DataLoader, Sized(tmp_path, small())))


@WORKERS
def test_a_step_that_fails_raises_torchvisions_exception(workers):
    dataset = Photos(v1.Compose([v1.RandomCrop(30), v1.ToTensor()]))
    with pytest.raises(ValueError, match="Required crop size"):
        epoch(stoker.DataLoader, dataset, num_workers=workers)


@WORKERS
def test_draws_follow_the_seed_and_differ_between_epochs(workers):
    def drawn(seed):
        torch.manual_seed(seed)
        loader = stoker.DataLoader(Photos(crops()), 2, sampler=[0] * 4, num_workers=workers)
        return [crop.numpy().tobytes() for _ in range(2) for batch in loader for crop in batch["image"]]

    first = drawn(0)
    assert first == drawn(0)
    assert len({*first, *drawn(1)}) == 16

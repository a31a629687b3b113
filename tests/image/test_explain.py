"""`explain()` marks as "Python" the steps that really run as written, and no others."""

import pytest
import torch
from PIL import Image, ImageOps
from torch.utils import data
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

import stoker
from stoker import image
from stoker.image import kernel
from tests.image.samples import encoded, scene

NATIVE = [v1.RandomResizedCrop(16), v1.RandomHorizontalFlip(), v1.ToTensor()]
MIXED = [v1.CenterCrop(20), v1.Resize(16, v1.InterpolationMode.LANCZOS), ImageOps.invert, v1.ToTensor()]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("photos") / "cat").mkdir()
    (folder / "0.jpg").write_bytes(encoded(scene(30, 40)))
    (folder.parent / "dog").mkdir()
    (folder.parent / "dog" / "0.jpg").write_bytes(encoded(scene(30, 40)))
    return folder.parent


class Own(data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.transform(Image.new("RGB", (40, 30)))


def marked(text, word):
    """The names at the start of the lines that say this about a step."""
    return [line.split()[0] for line in text.splitlines() if f"  {word}" in line]


@pytest.fixture(
    params=[
        lambda root, steps: stoker.read(root).map_image(*steps),
        lambda root, steps: image.Compose(steps),
        lambda root, steps: stoker.DataLoader(ImageFolder(root, v1.Compose(steps))),
        lambda root, steps: stoker.DataLoader(ImageFolder(root, image.Compose(steps)), num_workers=1),
        lambda root, steps: stoker.DataLoader(data.Subset(Own(v1.Compose(steps)), [0])),
    ]
)
def explained(request, root):
    return lambda steps: request.param(root, steps).explain()


def test_nothing_is_called_python_where_every_step_is_on_the_kernel(explained):
    assert marked(explained(NATIVE), "kernel") == ["RandomResizedCrop", "RandomHorizontalFlip", "ToTensor"]
    assert "Python" not in explained(NATIVE)


def test_each_step_that_runs_as_written_is_named_with_a_reason(explained):
    text = explained(MIXED)
    assert marked(text, "Python: ") == ["Resize", "invert"]
    assert marked(text, "kernel") == ["CenterCrop", "ToTensor"]
    assert all(len(line.partition("Python: ")[2]) > 20 for line in text.splitlines() if "Python" in line)


def test_a_dataset_lists_its_other_steps_without_reading_a_row():
    rows = stoker.from_table({"image": [b"no image"], "x": [1]}).select("image").map_image().map(dict)
    assert marked(rows.explain(), "Python") == ["map(dict)"]
    assert len(marked(rows.explain(), "built in")) == 1


def test_without_the_kernel_no_step_is_said_to_run_on_it(root, monkeypatch):
    loader, dataset = (
        stoker.DataLoader(ImageFolder(root, v1.Compose(NATIVE))),
        stoker.read(root).map_image(NATIVE),
    )
    monkeypatch.setattr(kernel, "native", None)
    for text in (loader.explain(), dataset.explain()):
        assert marked(text, "kernel") == []
        assert "install a C++ compiler" in text


def test_the_loader_says_why_a_whole_dataset_runs_as_written_and_draws_nothing(root):
    state, folder = torch.get_rng_state(), ImageFolder(root, v1.Compose(NATIVE))
    assert "decodes only the crop" in stoker.DataLoader(folder).explain()
    assert "given one decoded RGB image" in stoker.DataLoader(Own(v1.Compose(NATIVE))).explain()
    assert "native=False" in stoker.DataLoader(folder, native=False).explain()
    assert "none of its attributes" in stoker.DataLoader([1, 2]).explain()
    assert torch.get_rng_state().equal(state)


def test_the_loader_says_that_grey_images_run_as_written_unless_the_kernel_decodes_them(root):
    assert "only for RGB images" in stoker.DataLoader(Own(v1.Compose(NATIVE))).explain()
    assert "only for RGB images" not in stoker.DataLoader(ImageFolder(root, v1.Compose(NATIVE))).explain()


def test_a_hook_is_given_as_the_reason(root):
    (crop := v1.CenterCrop(8)).register_forward_hook(lambda module, given, result: result)
    assert "CenterCrop  Python: It has a hook" in stoker.DataLoader(ImageFolder(root, crop)).explain()

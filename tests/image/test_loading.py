"""From a folder to batches, as a user goes."""

import gc

import pytest
import torch
from torchvision import datasets, transforms

import stoker
from stoker import image
from stoker.image import kernel
from tests.image.samples import encoded, scene


@pytest.fixture
def folder(tmp_path):
    for number in range(12):
        path = tmp_path / ("cats", "dogs")[number // 6] / f"{number:02}.jpg"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(encoded(scene(50 + number, 70, number), ("JPEG", "PNG", "WEBP")[number % 3]))
    return tmp_path


def epoch(dataset, column="image", **options):
    with stoker.Loader(dataset, 5, **options) as loader:
        return torch.cat([batch[column] for batch in loader])


def test_batches_are_image_folders_whatever_the_files_really_hold(folder):
    steps = transforms.Compose([transforms.Resize(40), transforms.CenterCrop(32), transforms.ToTensor()])
    expected = torch.stack([pixels for pixels, _ in datasets.ImageFolder(folder, steps)])
    torch.testing.assert_close(epoch(stoker.read(folder).map_image(steps)), expected, atol=2.01 / 255, rtol=0)


def test_crops_depend_on_the_seed_and_the_view_but_not_on_workers(folder):
    steps = image.RandomResizedCrop(16), image.Normalize(dtype="bfloat16")
    views = stoker.read(folder).map_image(*steps, output="view").map_image(*steps)
    first = epoch(views, num_workers=0)
    assert first.dtype == torch.bfloat16
    assert torch.equal(epoch(views, num_workers=3), first)
    assert not torch.equal(epoch(views, seed=1), first)
    assert not torch.equal(epoch(views, "view"), first)


def test_a_bad_file_is_named_or_skipped_and_listed(folder):
    path = folder / "dogs" / "06.jpg"
    path.write_bytes(path.read_bytes()[:-100])
    dataset = stoker.read(folder).map_image(image.RandomCrop(8))
    with pytest.raises(stoker.DataError, match=r"06\.jpg.*cut short"):
        epoch(dataset)
    with stoker.Loader(dataset, 5, on_error="skip", max_error_rate=0.5) as loader:
        assert sum(len(batch["image"]) for batch in loader) == 11
        assert loader.report().skipped == 1
        assert "06.jpg" in str(loader.report().errors[0])


def test_images_of_different_sizes_are_refused_naming_a_resize(folder):
    with pytest.raises(stoker.StokerError, match=r"(?i)resize"):
        epoch(stoker.read(folder).map_image())


def test_decoded_pixels_of_any_size_go_through_a_second_map_image(folder):
    photos, resize, crop = stoker.read(folder), image.Resize(40), image.CenterCrop(32)
    assert torch.equal(epoch(photos.map_image(resize).map_image(crop)), epoch(photos.map_image(resize, crop)))


@pytest.mark.skipif(not (kernel.native and kernel.native.JPEG_LIBRARY), reason="needs the JPEG kernel")
def test_marks_in_jpegs_are_kept_within_their_share_of_the_budget():
    photo = encoded(scene(400, 600), subsampling=0, quality=20)
    files = stoker.from_table({"image": [photo + b"%d" % row for row in range(150)]})

    def index_bytes(memory):
        gc.collect()
        crops = files.map_image(image.CenterCrop(8))
        with stoker.Loader(crops, 10, memory=memory, num_workers=0) as loader:
            assert all((batch["image"] == batch["image"][0]).all() for batch in loader)
        return crops._node.step._call.program(3).index_bytes

    assert index_bytes(2 << 20) <= (2 << 20) / 16 < index_bytes(1 << 30)

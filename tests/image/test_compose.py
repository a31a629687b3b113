"""`image.Compose` against torchvision, alone and in torch's own loader."""

import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils import data
from torchvision import transforms as v1

import stoker
from stoker import image
from tests.image.samples import encoded, exif_with, scene

PHOTO = encoded(scene(40, 60))
CROPS = image.Compose([image.RandomResizedCrop(16), image.RandomHorizontalFlip(), image.ToFloat()])


def opened(content):
    return Image.open(io.BytesIO(content))


def test_a_path_bytes_and_a_pil_image_give_torchvisions_tensor(tmp_path):
    (path := tmp_path / "é.jpg").write_bytes(PHOTO)
    ours = image.Compose([image.Resize(24), ImageOps.invert, v1.CenterCrop(20), image.Normalize(0.5, 0.5)])
    theirs = v1.Compose(
        [v1.Resize(24), ImageOps.invert, v1.CenterCrop(20), v1.ToTensor(), v1.Normalize(0.5, 0.5)]
    )
    for given in (path, str(path), PHOTO, opened(PHOTO)):
        torch.testing.assert_close(ours(given), theirs(opened(PHOTO)), atol=4.1 / 255, rtol=0)


def test_a_result_shares_no_memory_with_the_pil_image(with_and_without_kernel):
    # The larger one fills several of Pillow's blocks of memory.
    for size in ((5, 7), (2100, 2100)):
        picture = opened(PHOTO).resize(size, Image.NEAREST)
        expected, result = np.array(picture), image.Compose([])(picture)
        picture.paste(0, (0, 0, 3, 3))
        np.testing.assert_array_equal(result.permute(1, 2, 0), expected)


def test_files_are_turned_upright_and_a_pil_image_is_not():
    turned, decode = encoded(scene(40, 60), exif=exif_with(6)), image.Compose([])
    assert decode(turned).equal(v1.PILToTensor()(ImageOps.exif_transpose(opened(turned))))
    assert decode(opened(turned)).equal(v1.PILToTensor()(opened(turned)))


@pytest.mark.parametrize("mode", ["L", "RGBA"])
def test_a_pil_image_is_converted_to_rgb(mode):
    picture = opened(PHOTO).convert(mode)
    assert image.Compose([])(picture).equal(v1.PILToTensor()(picture.convert("RGB")))


@pytest.mark.parametrize(
    ("given", "message"),
    [(io.BytesIO(PHOTO), r"pass file\.read\(\)"), (None, "not NoneType"), (3, "not int")],
)
def test_what_is_no_image_is_refused_in_composes_own_words(given, message):
    with pytest.raises(stoker.DataError, match=f"^Compose takes a path.*{message}"):
        CROPS(given)


class Repeated(data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return CROPS(PHOTO)


@pytest.mark.parametrize("workers", [0, 2])
def test_draws_follow_torchs_seed_and_differ_between_rows_workers_and_epochs(workers):
    def crops(seed):
        torch.manual_seed(seed)
        loader = data.DataLoader(Repeated(), 3, num_workers=workers)
        return [crop.numpy().tobytes() for _ in range(2) for batch in loader for crop in batch]

    first = crops(0)
    assert first == crops(0)
    assert len({*first, *crops(1)}) == 24


def test_inside_map_image_it_is_its_steps():
    photos = stoker.from_table({"image": [PHOTO] * 2})
    plain = photos.map_image(image.RandomResizedCrop(16), image.RandomHorizontalFlip(), image.ToFloat())
    assert np.array_equal(photos.map_image(CROPS)[1]["image"], plain[1]["image"])


def test_it_can_be_pickled_for_spawned_workers():
    results = []
    for compose in (CROPS, pickle.loads(pickle.dumps(CROPS))):
        torch.manual_seed(0)
        results.append(compose(PHOTO))
    assert results[0].equal(results[1])


def test_errors_name_the_file_or_the_step(tmp_path):
    (tmp_path / "cut.jpg").write_bytes(PHOTO[:-200])
    with pytest.raises(stoker.DataError, match=r"cut\.jpg: the image is damaged") as caught:
        CROPS(tmp_path / "cut.jpg")
    assert "on_error" not in str(caught.value)
    with pytest.raises(FileNotFoundError, match="absent"):
        CROPS(tmp_path / "absent.jpg")
    with pytest.raises(stoker.ConfigError, match=r"^Compose: Normalize is a class"):
        image.Compose([image.Normalize])

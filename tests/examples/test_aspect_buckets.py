import numpy as np
import pytest
from PIL import Image

import stoker
from examples import aspect_buckets
from stoker import image
from stoker.image import buckets


def test_batches_have_one_shape_and_each_image_keeps_its_caption(tmp_path):
    aspect_buckets.write_images(tmp_path)
    made = list(aspect_buckets.captioned_batches(tmp_path))
    assert len(made) == 20
    assert {tuple(images.shape[2:]) for images, _ in made} == set(aspect_buckets.SIZES)
    for images, captions in made:
        colours = [aspect_buckets.COLOURS[channel] for channel in images.mean((2, 3)).argmax(1)]
        assert captions == [f"a {colour} wall" for colour in colours]


def test_ranks_get_each_image_once_in_its_nearest_bucket_after_one_scan_of_headers(tmp_path, monkeypatch):
    aspect_buckets.write_images(tmp_path, 30)
    sizes, headers = np.array(aspect_buckets.SIZES), []
    expected = {}
    for path in tmp_path.glob("*.jpg"):
        with Image.open(path) as picture:
            errors = np.log(sizes[:, 0] / sizes[:, 1] * picture.width / picture.height)
        expected[path.name] = aspect_buckets.SIZES[np.abs(errors).argmin()]
        path.with_suffix(".txt").unlink()
    (tmp_path / "broken.jpg").write_bytes(b"no image")
    header_of = buckets.header_of
    monkeypatch.setattr(
        buckets, "header_of", lambda value, *rest: headers.append(value) or header_of(value, *rest)
    )
    data = stoker.read_images(tmp_path).map_image(image.AspectBuckets(aspect_buckets.SIZES))
    options = {"shuffle": True, "group_by": "bucket", "on_error": "skip", "world_size": 2}
    loaders = [stoker.Loader(data, 4, rank=rank, **options) for rank in range(2)]
    for _ in range(2):
        shares = [list(loader) for loader in loaders]
        assert len(shares[0]) == len(shares[1]) == len(loaders[0])
        seen = [
            (path, batch["image"].shape[2:]) for share in shares for batch in share for path in batch["path"]
        ]
        assert set(seen) == set(expected.items())
        assert len(seen) == 31
    # A scan is given references to the files, and a loop their bytes.
    assert sum(not isinstance(value, bytes) for value in headers) == 31 * len(loaders)


def test_buckets_without_group_by_get_an_error_that_names_it(tmp_path):
    for number, size in enumerate([(48, 16), (16, 48)]):
        Image.new("RGB", size).save(tmp_path / f"{number}.png")
    photos = stoker.read(tmp_path).map_image(image.AspectBuckets([(8, 24), (24, 8)]))
    with pytest.raises(stoker.DataError, match='group_by="bucket"'):
        list(stoker.Loader(photos, 2, num_workers=0))

"""`Views` against its pipelines run one at a time, and its column on the way to the batch."""

import numpy as np
import pytest
import torch
from PIL import ImageOps
from torchvision.transforms import v2

import stoker
from stoker import ConfigError, image
from stoker.image.map_image import MapImage
from tests.image.samples import (
    as_array,
    assert_same_distribution,
    encoded,
    mapped,
    mean_distance,
    opened,
    scene,
)

FILES = [encoded(scene(40 + n, 60, n), ("JPEG", "PNG", "WEBP")[n % 3]) for n in range(7)]
LARGE, SMALL = [image.RandomResizedCrop(16), image.Normalize()], [image.RandomResizedCrop(8)]


def photos(*steps, files=FILES):
    return stoker.from_table({"image": files, "id": np.arange(len(files))}).map_image(*steps)


def epoch(dataset, **options):
    with stoker.Loader(dataset, 2, **{"executor": "threads", **options}) as loader:
        return [batch["image"] for batch in loader]


@pytest.mark.parametrize(
    "shared", [[], [v2.Resize(30), v2.RandomInvert(1)], [ImageOps.mirror], [v2.PILToTensor()]]
)
def test_each_view_is_what_its_pipeline_gives_alone(with_and_without_kernel, shared):
    pipelines = [
        [v2.CenterCrop(9)],
        [v2.Pad((-20, 0, 0, -3)), v2.Resize((12, 10)), v2.Grayscale()],
        [v2.Resize((8, 8)), v2.Lambda(v2.functional.vflip), v2.ToImage(), v2.ToDtype(torch.half, scale=True)],
    ]
    views = mapped(FILES, *shared, image.Views(pipelines[0], image.Compose(pipelines[1]), pipelines[2]))
    for steps, results, top in zip(pipelines, views.values(), (255, 255, 1), strict=True):
        for data, result in zip(FILES, results, strict=True):
            expected = as_array(v2.Compose([*shared, *steps])(opened(data)))
            assert mean_distance(result, expected) <= top / 255


def test_views_draw_apart_after_the_shared_steps_drew_once():
    crop = [image.RandomResizedCrop(8), image.ColorJitter(0.5)]
    first, second = mapped(FILES[:1] * 400, image.Views(crop, crop)).values()
    assert abs(np.corrcoef(first.mean((1, 2, 3)), second.mean((1, 2, 3)))[0, 1]) < 0.2
    assert_same_distribution(second, mapped(FILES[:1] * 400, crop), slack=1)
    np.testing.assert_array_equal(*mapped(FILES, crop, image.Views([], [])).values())


def test_a_batch_holds_a_tuple_that_does_not_depend_on_workers():
    dataset = photos(image.Views(LARGE, SMALL, SMALL))
    batches = epoch(dataset, num_workers=0)
    assert type(batches[0]) is tuple
    assert [(*view.shape, view.dtype) for view in batches[0]] == [
        (2, 3, 16, 16, torch.float32),
        *[(2, 3, 8, 8, torch.uint8)] * 2,
    ]
    torch.testing.assert_close(epoch(dataset, num_workers=2), batches, rtol=0, atol=0)
    assert [view.shape for view in dataset[0]["image"]] == [(3, 16, 16), (3, 8, 8), (3, 8, 8)]


@pytest.mark.parametrize("second", [LARGE, SMALL, LARGE[:1]], ids=["alike", "other size", "other type"])
@pytest.mark.parametrize(
    "then",
    [
        lambda data: data.rename({"image": "x"}).rename({"x": "image"}),
        lambda data: data.map(lambda row: {"width": row["image"][1].shape[-1]}, merge=True),
        lambda data: data.map(lambda row: row).map(lambda row: row),
        lambda data: data.map(lambda row: {"image": list(map(torch.tensor, row["image"]))}, merge=True),
        lambda data: data.map(lambda row: {"a": {"b": row["image"]}}).map(
            lambda row: {"image": row["a"]["b"]}
        ),
        lambda data: data.map_batches(lambda batch: {"x": batch["image"]}).map_batches(
            lambda batch: {"image": batch["x"]}
        ),
        lambda data: data.map_batches(lambda batch: {"image": list(batch["image"])}),
        lambda data: data.map_batches(lambda batch: {"sum": batch["image"][1].sum((1, 2, 3))}, merge=True),
        lambda data: data.map_batches(lambda batch: batch),
        lambda data: stoker.concat([data, data]).take(7),
    ],
    ids=[
        "rename",
        "map",
        "whole row",
        "tensors",
        "moved",
        "batch moved",
        "batch as a list",
        "map_batches merged",
        "map_batches",
        "concat",
    ],
)
def test_later_steps_leave_the_tuple_as_it_is(then, second):
    dataset = photos(image.Views(LARGE, second))
    batches = epoch(then(dataset))
    assert type(batches[0]) is tuple
    torch.testing.assert_close(batches, epoch(dataset), rtol=0, atol=0)


def test_a_function_may_stack_views_and_other_tuples_are_stacked_as_ever():
    views = photos(image.Views(SMALL, SMALL, SMALL))
    stacked = epoch(views.map(lambda row: {"image": np.stack(row["image"])}))
    assert stacked[0].equal(torch.stack(epoch(views)[0], 1))
    assert epoch(photos(SMALL).map(lambda row: {"image": (row["image"],) * 3}))[0].shape == (2, 3, 3, 8, 8)


def test_views_that_a_function_returns_come_back_from_worker_processes():
    views = photos(image.Views(LARGE, LARGE[:1]))
    batches = epoch(views.map(lambda row: row), executor="processes", num_workers=1)
    torch.testing.assert_close(batches, epoch(views), rtol=0, atol=0)


def test_rows_with_different_numbers_of_views_are_refused():
    uneven = photos(image.Views(SMALL, SMALL)).map(lambda row: {"image": row["image"][: 1 + row["id"] % 2]})
    with pytest.raises(stoker.DataError, match="2 views in some rows"):
        epoch(uneven)


def test_a_bad_file_is_left_out_of_every_view():
    views = image.Views([image.Resize((8, 8))], [image.CenterCrop(4)])
    kept = epoch(photos(views, files=[FILES[0], FILES[0][:99]]), on_error="skip", max_error_rate=1)
    torch.testing.assert_close(kept, epoch(photos(views, files=FILES[:1])))


def test_a_view_of_several_sizes_is_named():
    with pytest.raises(stoker.DataError, match=r'(?s)"image.1" has shape.*End each view'):
        epoch(photos(image.Views(SMALL, [])))


def test_compose_returns_a_tuple_of_tensors():
    views = image.Compose([image.Views(LARGE, SMALL)])(FILES[0])
    assert type(views) is tuple
    assert [view.shape for view in views] == [(3, 16, 16), (3, 8, 8)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (image.Views, "a pipeline for each view"),
        (lambda: image.Views([LARGE, SMALL]), "Unpack the list"),
        (lambda: image.Views([LARGE] * 2, [SMALL] * 8), "Unpack the list"),
        (lambda: image.Views([v2.Compose([v2.Resize(8)]), image.Compose(SMALL)]), "Unpack the list"),
        (lambda: image.Views(LARGE, [image.Compose(SMALL)] * 8), "Unpack the list"),
        (lambda: MapImage([image.Views(SMALL), image.Normalize()]), "the last step"),
        (lambda: MapImage([image.Views([image.Views(SMALL)])]), "the last step"),
        (lambda: MapImage([image.Views(SMALL)], masks=["mask"]), "masks cannot follow"),
        (lambda: epoch(photos(image.Views(SMALL)).map_image(image.Normalize())), "before Views"),
    ],
)
def test_what_cannot_work_with_views_is_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()

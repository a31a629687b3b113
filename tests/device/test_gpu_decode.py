"""`map_image(device=...)` against the same steps on the host."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import io

import stoker
from stoker import image
from tests.image.samples import decibels, encoded, exif_with, scene

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
]
PHOTO = Image.fromarray(scene(40, 56))
PLAIN = [
    *(encoded(scene(40 + 3 * turn, 56, turn), exif=exif_with(turn), subsampling=0) for turn in range(1, 9)),
    encoded(PHOTO.convert("L")),
    encoded(PHOTO, restart_marker_rows=1, subsampling=0) + b"trailing bytes",
]
OTHERS = [
    encoded(PHOTO, "PNG"),
    encoded(PHOTO, progressive=True),
    encoded(PHOTO.convert("CMYK")),
    encoded(PHOTO, keep_rgb=True),
]
CROP = image.RandomResizedCrop(24)


def table(files):
    return stoker.from_table({"image": files, "row": list(range(len(files)))})


def epoch(dataset, batch_size=4, **options):
    with stoker.Loader(dataset, batch_size, **options) as loader:
        batches = list(loader)
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


@pytest.fixture
def calls(monkeypatch):
    """How many files each call of torchvision's decoder got."""
    counts, decode = [], io.decode_jpeg
    monkeypatch.setattr(
        io, "decode_jpeg", lambda files, *rest: counts.append(len(files)) or decode(files, *rest)
    )
    return counts


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ([CROP, image.RandomHorizontalFlip(), image.RandomVerticalFlip()], {}),
        ([image.Resize(30, "bicubic"), image.CenterCrop(34)], {}),
        ([image.Resize((16, 8), "nearest")], {"exif": False}),
        ([image.RandomCrop(44, 9, padding_mode="reflect")], {"mode": "L"}),
        ([image.RandomCrop(50, 8, fill=(1, 2, 3))], {"output": "view"}),
    ],
)
def test_crops_flips_and_orientations_are_the_hosts(device, steps, options, calls):
    name, files = options.get("output", "image"), table(PLAIN + OTHERS)
    ours = epoch(files.map_image(*steps, device=device, **options).select(name), shuffle=True)[name]
    assert (ours.device.type, ours.dtype) == (device, torch.uint8)
    assert (sum(calls), len(calls)) == (len(PLAIN), 4)
    theirs = epoch(files.map_image(*steps, **options).select(name), shuffle=True)[name]
    assert min(map(decibels, ours.cpu().numpy(), theirs.numpy())) > (40 if device == "cpu" else 33)


@pytest.mark.parametrize("device", DEVICES)
def test_masks_and_normalising_follow_also_behind_a_function_in_workers(device):
    masks = [encoded(scene(40, 56, seed)[..., 0], "PNG") for seed in range(3)]
    rows = stoker.from_table({"image": [PLAIN[-1], PLAIN[-2], OTHERS[0]], "mask": masks}).map(dict)
    steps = (CROP, image.RandomHorizontalFlip(), image.Normalize([0.5], [2.0]))
    ours = epoch(rows.map_image(*steps, masks=["mask"], device=device), executor="processes", num_workers=1)
    theirs = epoch(rows.map_image(*steps, masks=["mask"]), num_workers=0)
    assert torch.equal(ours["mask"], theirs["mask"])
    torch.testing.assert_close(ours["image"].cpu(), theirs["image"], rtol=0, atol=0.01)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_damaged_files_are_skipped_exactly_as_on_the_host():
    rng, good = np.random.default_rng(0), PLAIN[0]
    files = [good[:-200], b"", b"<html>", None, good[:300]]
    for _ in range(300):
        damaged = bytearray(good)
        damaged[rng.integers(2, rng.choice([700, len(good)]))] = rng.choice([0, 255, rng.integers(256)])
        files.append(bytes(damaged))
    options = {"on_error": "skip", "max_error_rate": 1, "batch_size": 64}
    ours, theirs = (
        epoch(table(files).map_image(CROP, device=device, max_pixels=10**5), **options)["row"].tolist()
        for device in ("cpu", None)
    )
    assert ours == theirs
    assert 5 <= ours[0] < len(ours) < 300


def test_errors_name_the_row():
    with pytest.raises(stoker.DataError, match=r"row 1.*cut short"):
        epoch(table([PLAIN[0], PLAIN[0][:-200]]).map_image(CROP, device="cpu"))
    with pytest.raises(stoker.DataError, match=r"row 1.*cannot be stacked"):
        epoch(table(PLAIN).map_image(device="cpu"))


def test_a_file_that_the_device_declines_is_decoded_on_the_host(monkeypatch):
    def choosy(files, *rest, decode=io.decode_jpeg):
        if any(len(file) == len(PLAIN[2]) for file in files):
            raise RuntimeError("Unknown chroma subsampling")
        return decode(files, *rest)

    monkeypatch.setattr(io, "decode_jpeg", choosy)
    with pytest.warns(RuntimeWarning, match="declined a JPEG.*Unknown chroma"):
        ours = epoch(table(PLAIN).map_image(CROP, device="cpu"))["image"]
    theirs = epoch(table(PLAIN).map_image(CROP))["image"]
    assert torch.equal(ours[2], theirs[2])
    assert (ours.int() - theirs).abs().max() <= 2


def test_a_device_that_is_out_of_memory_is_not_taken_to_decline_a_file(monkeypatch):
    def fail(*arguments):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB.")

    monkeypatch.setattr(io, "decode_jpeg", fail)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        list(stoker.Loader(table(PLAIN).map_image(CROP, device="cpu"), 2))


def test_a_look_at_one_row_decodes_on_the_host():
    ours, theirs = (
        table(PLAIN).map_image(CROP, image.Normalize(), device=name)[1] for name in ("cuda", None)
    )
    assert np.array_equal(ours["image"], theirs["image"])


def test_what_cannot_run_on_a_device_is_refused():
    files = table(PLAIN)
    decoded = files.map_image(CROP, device="cpu")
    for message, attempt in {
        "not on .mps.": lambda: files.map_image(CROP, device="mps"),
        "Apply the others to the batch": lambda: files.map_image(lambda photo: photo, device="cpu"),
        "No later step": lambda: epoch(decoded.map(dict)),
        "collate_fn": lambda: epoch(decoded, collate_fn=list),
        "all parts": lambda: epoch(stoker.concat([decoded, files.map_image(CROP)])),
        "gives tensors": lambda: epoch(decoded, output="numpy"),
        "one device": lambda: epoch(decoded, device="meta"),
    }.items():
        with pytest.raises(stoker.ConfigError, match=message):
            attempt()

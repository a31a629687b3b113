"""Quick checks of the installed package, which need only its own dependencies and pytest.

With STOKER_EXPECT_KERNELS=1, a native kernel that was not built is a failure.
"""

import importlib
import json
import os
import re
import subprocess
import sys
import sysconfig
from importlib import metadata, resources
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import stoker
from stoker import image
from stoker.image import kernel

ROOT = Path(__file__).parents[1]
KERNELS = sorted(path.parent.name for path in ROOT.glob("native/*/CMakeLists.txt"))
PHOTOS_PER_CLASS = 20

expects_kernels = pytest.mark.skipif(
    os.environ.get("STOKER_EXPECT_KERNELS") != "1", reason="STOKER_EXPECT_KERNELS is not 1"
)


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def save_photo(path, seed, **options):
    colours = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(colours).resize((640, 480), Image.Resampling.BICUBIC).save(path, quality=95, **options)


def test_the_first_example_of_the_readme_runs_and_warns_only_if_slow(tmp_path):
    for name in ("cat", "dog"):
        for number in range(PHOTOS_PER_CLASS):
            save_photo(tmp_path / "photos" / "train" / name / f"{number}.jpg", number)
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    done = run(
        sys.executable, "-c", f"{example}print(images.shape, images.dtype, labels.dtype)", cwd=tmp_path
    )
    last = 2 * PHOTOS_PER_CLASS % 32
    assert done.stdout.splitlines()[-1] == f"torch.Size([{last}, 3, 224, 224]) torch.float32 torch.int64"
    decodes_jpeg = bool(kernel.native and kernel.native.JPEG_LIBRARY)
    assert ("For full speed" in done.stderr) != decodes_jpeg, done.stderr


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
def test_the_jpeg_library_crops_and_shrinks_as_pillow_does(tmp_path, subsampling, progressive):
    """Each takes its own path through libjpeg-turbo, whose release differs between installations."""
    path = tmp_path / "cat" / "0.jpg"
    save_photo(path, 0, subsampling=subsampling, progressive=progressive)
    for height in (480, 240, 120, 60):
        steps = image.Resize(height), image.CenterCrop(34)
        found = np.asarray(stoker.read(tmp_path).map_image(*steps)[0]["image"]).transpose(1, 2, 0)
        width = height * 4 // 3
        with Image.open(path) as photo:
            whole = np.asarray(photo.resize((width, height), Image.Resampling.BILINEAR), dtype=int)
        expected = whole[height // 2 - 17 : height // 2 + 17, width // 2 - 17 : width // 2 + 17]
        assert np.abs(found - expected).mean() < 3


@expects_kernels
@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_was_built(name):
    module = importlib.import_module(f"stoker._{name}")
    assert module.__file__.endswith(sysconfig.get_config_var("EXT_SUFFIX"))


@expects_kernels
def test_the_image_kernel_decodes_jpeg_and_png_itself():
    assert kernel.native.JPEG_LIBRARY.startswith("libjpeg-turbo")
    assert kernel.native.PNG_LIBRARY.startswith("zlib")


def test_type_checkers_find_the_marker_and_a_stub_for_every_kernel():
    names = ["py.typed", *(f"_{name}.pyi" for name in KERNELS)]
    assert [name for name in names if not (resources.files("stoker") / name).is_file()] == []


def test_the_command_is_installed_and_knows_every_kernel(tmp_path):
    command = Path(sysconfig.get_path("scripts")) / "stoker"
    if not command.exists() and Path(stoker.__file__).is_relative_to(ROOT / "src"):
        pytest.skip("Stoker runs from its source")
    facts = json.loads(run(command, "info", "--json", cwd=tmp_path).stdout)
    assert facts["versions"]["stoker"] == metadata.version("stoker")
    assert sorted(facts["kernels"]) == KERNELS

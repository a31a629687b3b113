"""The kernel's sources, built in other ways than the installed module was."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from stoker.image import kernel

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "native" / "image"
LOOPS = ["loops", "loops_avx2", "loops_avx512", "loops_neon", "effect_loops"]
RESAMPLER = ["geometry", "taps", "resample", *LOOPS, "canvas"]


def require(*programs):
    if sys.platform != "linux" or platform.machine() != "x86_64":
        pytest.skip("these builds are made on x86-64 Linux")
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"not installed: {', '.join(missing)}")


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def build(compiler, files, target, *flags):
    # As one unit, since reading the standard headers takes most of the time.
    source = target.with_suffix(".cpp")
    source.write_text("".join(f'#include "{file}"\n' for file in files))
    output_of(compiler, "-std=c++17", "-ffp-contract=off", f"-I{SOURCES}", source, "-o", target, *flags)
    return target


def test_neon_gives_the_bytes_of_avx2_and_of_plain_code(tmp_path):
    require("g++", "aarch64-linux-gnu-g++", "qemu-aarch64")
    files = [HERE / "loops_driver.cpp", *(f"{name}.cpp" for name in RESAMPLER)]
    here = output_of(build("g++", files, tmp_path / "x86"))
    arm = output_of("qemu-aarch64", build("aarch64-linux-gnu-g++", files, tmp_path / "arm", "-O2", "-static"))
    assert arm.split()[::2] == ["NEON", "plain"]
    assert len(set((here + arm).split()[1::2])) == 1


def test_the_kernels_tests_pass_under_address_sanitizer(tmp_path):
    require("g++")
    pybind11 = pytest.importorskip("pybind11")
    runtimes = [
        output_of("g++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")
    ]
    if not Path(runtimes[0]).is_file() or not (kernel.native and kernel.native.JPEG_LIBRARY):
        pytest.skip("AddressSanitizer or libjpeg-turbo's headers are not installed")
    flags = ["-shared", "-fPIC", "-fsanitize=address", "-pipe", "-DSTOKER_JPEG", "-ljpeg"]
    flags += ["-DSTOKER_PNG", "-lz"] if kernel.native.PNG_LIBRARY else []
    flags += [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    build("g++", sorted(SOURCES.glob("*.cpp")), tmp_path / "_image.so", *flags)
    script = (
        "import sys, _image; sys.modules['stoker._image'] = _image\n"
        "import pytest; from stoker.image import kernel; assert kernel.native is _image\n"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    environment = {
        **os.environ,
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
        "PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    arguments = ["-qsx", "-p", "no:cacheprovider", HERE / "test_kernel.py"]
    assert " passed" in output_of(sys.executable, "-c", script, *arguments, env=environment)

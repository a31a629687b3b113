import json
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

from stoker.cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def stoker_command(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        return Result(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def pets(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(12):
        (home := tmp_path / "pets" / ("cat", "dog")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 255, (48, 64, 3), np.uint8)).save(home / f"{number:02}.jpg")
    return tmp_path / "pets"

import numpy as np
import pytest

from stoker.core.errors import DataError
from stoker.sources.tables import npy
from tests.sources.tables.reading import LOCAL, check_source, read_rows


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(npy, "_BLOCK_BYTES", 30_000)
    monkeypatch.setattr(npy, "STEP_BYTES", 5000)
    monkeypatch.setattr("stoker.sources.tables.cursors.STEP_BYTES", 5000)


def opened(path, columns=None):
    return npy.open_numpy(path, columns, LOCAL)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(5000,), (300, 3, 4), (60, 300), (9, 50, 50), (4, 0)])
def test_arrays_read_as_numpy_loads_them(tmp_path, save, order, shape):
    random = np.random.default_rng(0)
    parts = [np.asarray(random.integers(0, 999, shape), dtype, order) for dtype in (">i4", "<u2", ">i4")]
    for number, part in enumerate(parts):
        save(tmp_path / str(number), **{"arr" if save is np.save else "array": part})
    source = opened(tmp_path)
    assert source.direct == (shape == (9, 50, 50) and order == "C" and save is not np.savez_compressed)
    check_source(source, {"array": np.concatenate(parts).tolist()})
    assert source.read(0, np.array([0]), ["array"]).columns["array"].dtype == np.int32
    assert source.place(shape[0] + 1).startswith(f"{tmp_path}/1.np")


def test_records_become_nested_columns(tmp_path):
    records = np.array([(1, "é", [0.5, 2]), (2, "bc", [3, 4])], [("n", ">i2"), ("t", "U2"), ("v", "f4", 2)])
    np.save(tmp_path / "a.npy", records)
    rows = [{"n": 1, "t": "é", "v": [0.5, 2]}, {"n": 2, "t": "bc", "v": [3, 4]}]
    check_source(opened(tmp_path / "a.npy"), {"array": rows})


def test_a_compressed_member_is_inflated_once(tmp_path, fetched):
    values = np.random.default_rng(0).random(50_000)
    np.savez_compressed(tmp_path / "a.npz", x=values, unused=-values)
    source = opened(tmp_path / "a.npz")
    fetched.clear()
    pieces = [read_rows(source, range(start, start + 5000), ["x"])["x"] for start in range(0, 50_000, 5000)]
    assert np.array_equal(np.concatenate(pieces), values)
    assert sum(fetched) < values.nbytes


def test_objects_are_refused_and_never_unpickled(tmp_path):
    class Marks:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    np.save(tmp_path / "a.npy", np.array([Marks()]))
    np.savez(tmp_path / "b.npz", x=[1], y=np.array([Marks()]))
    for name in ("a.npy", "b.npz"):
        with pytest.raises(DataError, match="never unpickled"):
            opened(tmp_path / name)
    assert read_rows(opened(tmp_path / "b.npz", ["x"])) == {"x": [1]}
    assert not (tmp_path / "unpickled").exists()


def test_arrays_that_make_no_table_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=np.zeros(6), x_test=np.zeros(2), scale=1.0)
    with pytest.raises(DataError, match='"scale" is one value'):
        opened(tmp_path / "a.npz")
    with pytest.raises(DataError, match='"x_train" has 6 rows but "x_test" has 2'):
        opened(tmp_path / "a.npz", ["x_train", "x_test"])
    for other in (np.zeros((2, 4)), np.zeros((2, 3), np.int64)):
        np.save(tmp_path / "b.npy", np.zeros((2, 3)))
        np.save(tmp_path / "c.npy", other)
        with pytest.raises(DataError, match=r"b\.npy but of .*c\.npy"):
            opened(tmp_path / "*.npy")


def test_damage_names_the_file(tmp_path):
    values = np.random.default_rng(0).bytes(20_000)
    np.save(tmp_path / "a.npy", np.frombuffer(values, np.uint8))
    (tmp_path / "a.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-1])
    with pytest.raises(DataError, match=r"a\.npy: damaged"):
        opened(tmp_path / "a.npy")
    np.savez_compressed(tmp_path / "b.npz", x=np.frombuffer(values, np.uint8))
    data = bytearray((tmp_path / "b.npz").read_bytes())
    data[18_000] ^= 1
    (tmp_path / "b.npz").write_bytes(data)
    with pytest.raises(DataError, match=r'b\.npz, "x": damaged'):
        read_rows(opened(tmp_path / "b.npz"))

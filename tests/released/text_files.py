"""Text files whose rows are those of the first release, though it read some of their values otherwise."""

import json

import stoker

ROWS = range(60)


def lines(header, row):
    return "".join(f"{line}\n" for line in [*filter(None, [header]), *map(row, ROWS)])


FILES = {
    "quoted.csv": lines("id,text,x", lambda n: f'{n},"a ""b"",\n{n}",{n}.5').encode(),
    "dates.csv": lines("id,day", lambda n: f"{n},{n % 28 + 1:02}/03/2024").encode(),
    "windows.csv": lines("id;name;x", lambda n: f"{n};Zoë;{n},05").encode("cp1252"),
    "utf16.tsv": lines("id\tname", lambda n: f"{n}\tZoë").encode("utf-16"),
    "wide.csv": lines("id" + "".join(f",g{n}" for n in range(1100)), lambda n: f"{n}" + ",2" * 1100).encode(),
    "objects.jsonl": lines("", lambda n: json.dumps({"id": n, "call": {f"k{n % 3}": "x"}})).encode(),
}


def loader_of(folder, name):
    (folder / name).write_bytes(FILES[name])
    data = stoker.read(folder / name)
    return stoker.Loader(data, 8, shuffle=True, shuffle_window=24, seed=1, num_workers=0, output="numpy")

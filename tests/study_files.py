"""A study's spec and folder, as the tests write and read them."""

import csv


class Study:
    def __init__(self, folder):
        self.spec, self.out, self.diary = folder / "spec.toml", folder / "out", folder / "diary.txt"
        self.arguments = ["study", str(self.spec), "--out", str(self.out)]

    def write(self, seeds, rest):
        head = f"trial = 'trials:noted'\nseeds = {seeds}\n[settings]\ndiary = '{self.diary}'\n"
        self.spec.write_text(head + rest)

    def starts(self):
        lines = self.diary.read_text().splitlines() if self.diary.exists() else []
        return [tuple(map(float, line.split())) for line in lines]

    def rows(self):
        with (self.out / "results.csv").open(encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))

    def finished(self):
        return {file: file.stat().st_mtime_ns for file in self.out.glob("runs/*/*/result.json")}

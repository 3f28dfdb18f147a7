import json

import pytest

from simdrt.cli.main import main


class Batch:
    """Runs `simdrt batch` in this process, on files in a folder of its own."""

    def __init__(self, model, folder, capsys):
        self.model, self._capsys = model, capsys
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, *lines):
        """Each is a request, or bytes to write as they are."""
        data = [line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines]
        self.input.write_bytes(b"".join(line + b"\n" for line in data))

    def write_many(self, n_lines):
        """Of unlike lengths, so that they finish out of order, and a few bad ones."""
        self.write(
            *(
                {"id": n, "prompt": f"line {n}", "max_tokens": -1 if n % 50 == 3 else n * 7 % 23}
                for n in range(n_lines)
            )
        )

    def run(self, *flags):
        """Returns the exit code, and keeps stderr."""
        code = main(list(map(str, ["batch", self.model, self.input, self.output, *flags])))
        stdout, self.stderr = self._capsys.readouterr()
        assert stdout == ""
        return code

    def afresh(self, *flags):
        """The bytes of a run from the start. It leaves no output file."""
        self.output.unlink(missing_ok=True)
        self.run(*flags)
        data = self.output.read_bytes()
        self.output.unlink()
        return data

    def refusal(self, *flags):
        """The message of a run that must fail and leave the output as it is."""
        before = self.output.read_bytes() if self.output.is_file() else None
        assert self.run(*flags) == 1
        assert (self.output.read_bytes() if self.output.is_file() else None) == before
        return self.stderr.splitlines()[-1]

    @property
    def records(self):
        return [json.loads(line) for line in self.output.read_text("ascii").splitlines()]


@pytest.fixture
def batch(tiny, tiny_path, tmp_path, capsys):
    return Batch(tiny_path, tmp_path, capsys)

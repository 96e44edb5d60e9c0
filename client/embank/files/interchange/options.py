"""What the user says of a file, where its content leaves a doubt."""

import io
from dataclasses import dataclass

from embank_kernels.checks import as_flag
from embank_kernels.dtypes import DType
from embank_kernels.errors import InvalidArgument


@dataclass(frozen=True)
class Options:
    """The arguments of `Client.import_table`. `None` leaves one to the file."""

    key: str | None = None
    ids: str | None = None
    text: bool | None = None
    header: bool | None = None
    trim: bool | None = None
    encoding: str | None = None
    dtype: DType | None = None

    def __post_init__(self) -> None:
        for name in ("key", "ids", "encoding"):
            if not isinstance(value := getattr(self, name), str | None):
                raise InvalidArgument(f"{name} is {value!r}, but must be a string")
        for name in ("text", "header", "trim"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, as_flag(name, value))
        if self.counts_rows and self.text is not None:
            raise InvalidArgument(
                "--ids none counts the rows, so --text and --no-text do not apply"
            )
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InvalidArgument(
                f"encoding is {self.encoding!r}, but must be one such as utf-8, utf-16 or cp1252"
            ) from None

    @property
    def counts_rows(self) -> bool:
        """Whether `--ids none` was given."""
        return self.ids is not None and self.ids.lower() == "none"

    def refuse(self, kind_of_file: str, *names: str) -> None:
        """Refuse those of these options that were given, rather than ignore them."""
        for name in names:
            if (value := getattr(self, name)) is not None:
                flag = f"--no-{name}" if value is False else f"--{name}"
                raise InvalidArgument(f"{flag} was given, but does not apply to {kind_of_file}")

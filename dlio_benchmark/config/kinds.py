"""The kinds of key that several sections share."""

from typing import Annotated

from dlio_benchmark.config.fields import file_name, flag, output_path, text, whole

Flag = Annotated[bool, flag]
Text = Annotated[str, text]
OutputPath = Annotated[str, output_path]
FileName = Annotated[str, file_name]
Positive = Annotated[int, whole(1, 2**31)]

"""The type of every flag that names where output goes."""

from pathlib import Path

from dlio_benchmark.cli.program import flag_type
from dlio_benchmark.config import fields

output_text = flag_type(fields.output_path)
output_path = flag_type(lambda text: Path(fields.output_path(text)))

"""Reader for imitation's rollouts in Parquet files, as the Hugging Face Hub stores them."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from scil_imitation.data.builder import DemonstrationsBuilder
from scil_imitation.data.episodes import lists_to_array, make_episode
from scil_imitation.data.readers.directories import list_visible_files

_COLUMNS = ["obs", "acts", "terminal"]
_SHARD_PATTERN = re.compile(r"(\w+)-\d{5}-of-\d{5}")


def find_files(path: Path) -> list[Path]:
    """Return `path` if it is a Parquet file, or else those below it that hold rollouts.

    Raises:
        ValueError: If the files are shards of several splits.
    """
    files = [file for file in list_visible_files(path) if file.suffix.lower() == ".parquet"]
    files = [file for file in files if file == path or not _is_unrelated(file)]
    splits = {match[1] for file in files if (match := _SHARD_PATTERN.match(file.name))}
    if len(splits) > 1:
        raise ValueError(f"{path} has the splits {sorted(splits)}: pass the files of one split.")
    return files


def _is_unrelated(path: Path) -> bool:
    """Return whether `path` is a valid table of other data, such as a Minari episode."""
    try:
        return "acts" not in pq.read_schema(path).names
    except pa.ArrowException:
        return False


def collect_episodes(path: Path, builder: DemonstrationsBuilder) -> None:
    """Add the file's rows, one episode each, to `builder`. `infos`, a pickle, is not loaded."""
    try:
        with pq.ParquetFile(path) as file:
            if not set(_COLUMNS) <= set(file.schema_arrow.names):
                raise ValueError(
                    f"{path} has the columns {file.schema_arrow.names}, but imitation's rollouts "
                    f"have {_COLUMNS}. For custom arrays, use Demonstrations.from_arrays."
                )
            for row in file.iter_batches(batch_size=1, columns=_COLUMNS):
                observations = lists_to_array(row["obs"])[0]
                actions = lists_to_array(row["acts"])[0]
                builder.add_episode(make_episode(observations, actions, row["terminal"][0].as_py()))
    except pa.ArrowException as error:
        raise ValueError(f"{path} is damaged ({error}): download it again.") from error

"""Writes tasks.parquet, and the same as Arrow, with the nested and empty cells that real data sets have."""

import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq

table = pa.table(
    {
        "id": [7, 8],
        "messages": [
            [{"role": "system", "content": "be brief"}, {"role": "user", "content": "one"}],
            [{"role": "user", "content": "two é"}],
        ],
        "check": ["true", None],
        "files": [{"a.txt": "A"}, {"b.txt": "B"}],
        "env": pa.array([[("k", "v")], None], pa.map_(pa.string(), pa.string())),
        "grid": [[[1, None], [], [3]], None],
        "hash": pa.array([2**63 + 5, 1], pa.uint64()),
        "image": [{"bytes": b"\x89PNG"}, None],
        "tags": [["x", "y"], []],
        "reward_model": [{"ground_truth": "4"}, None],
        "difficulty": [0.5, float("nan")],
    }
)
pq.write_table(table, "tasks.parquet", row_group_size=1, compression="zstd")

table = table.set_column(2, "check", table["check"].dictionary_encode())
feather.write_feather(table, "tasks.feather", compression="lz4")
with pa.ipc.new_stream("tasks.arrow", table.schema) as stream:
    stream.write_table(table, max_chunksize=1)

"""What every trainer needs to know of a row. One that was made by hand may lack the newer fields."""

from __future__ import annotations

import base64
import functools
import io
import math
import warnings
from collections.abc import Sequence
from typing import Any

from .records import Row


@functools.lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    warnings.warn("interpose: " + message, stacklevel=3)


def response_start(row: Row) -> int:
    """Return where the response begins: at the first token that trains."""
    if 1 not in row.loss_mask:
        raise ValueError(f"row {row.row} of rollout {row.rollout_id} has no token to train on")
    return row.loss_mask.index(1)


def largest(rows: Sequence[Row]) -> Row:
    """Choose the row for a trainer that takes one of each rollout."""
    if len(rows) > 1:
        warn_once("this trainer takes one row of each rollout, so only the largest of a rollout's rows is trained on")
    return max(rows, key=lambda row: (row.branch == "main", sum(row.loss_mask)))


def versions(row: Row) -> list[str]:
    """Return the version of each stretch of trained tokens."""
    return [span["version"] for span in getattr(row, "version_spans", ())] or row.model_versions


def steps(row: Row) -> list[int] | None:
    """Return the row's versions as numbers, if they all are."""
    named = versions(row)
    return [int(version) for version in named] if named and all(version.isdecimal() for version in named) else None


def experts(row: Row) -> Any:
    """Return the row's routing as a NumPy array of [positions, *shape], or None."""
    if not row.routed_experts:
        return None
    import numpy

    numbers = numpy.frombuffer(base64.b64decode(row.routed_experts["data"]), "<i2")
    return numbers.astype(numpy.int32).reshape(-1, *row.routed_experts["shape"])


def pictures(row: Row) -> list[Any]:
    """Return the row's pictures as PIL images."""
    urls = getattr(row, "images", [])
    if not urls:
        return []
    from PIL import Image

    if not all(url.startswith("data:") for url in urls):
        raise ValueError(f"rollout {row.rollout_id} has a picture by its address: load the row's `images` yourself")
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB") for url in urls]


def first_routing(row: Row) -> dict[str, Any] | None:
    """Return the routing of only the row's first position."""
    if not row.routed_experts:
        return None
    size = 2 * math.prod(row.routed_experts["shape"])
    data = base64.b64decode(row.routed_experts["data"][: 4 * size])[:size]
    return {**row.routed_experts, "data": base64.b64encode(data).decode()}

"""Dictionaries keyed by sizes or addresses, of which a long-running program may see any number."""

from collections.abc import Hashable
from typing import Any

_LIMIT = 4096


def remember(memo: dict[Any, Any], key: Hashable, value: object) -> None:
    if len(memo) >= _LIMIT and key not in memo:
        memo.clear()
    memo[key] = value

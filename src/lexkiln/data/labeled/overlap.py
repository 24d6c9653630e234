"""Removes from the training split the examples whose input also occurs in a scored split."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

from lexkiln.data.labeled.config import SplitFilesConfig
from lexkiln.errors import UserError

log = logging.getLogger(__name__)
OVERLAP_DROP_REASON = "in_scored_split"
# For each scored split that has any: the number of its examples whose input is also trained on.
type Overlap = dict[str, int]


def remove_overlap[Example](
    splits: dict[str, list[Example]],
    config: SplitFilesConfig,
    drop_counts: Counter[str],
    get_key: Callable[[Example], Hashable],
    *,
    keep_overlap: bool = False,
    is_exempt: Callable[[Example], bool] = lambda _: False,
    unscored_splits: Collection[str] = (),
) -> Overlap:
    """Remove from `splits["train"]` each example whose key is in a scored split, and return the remaining overlap.

    Removed examples are counted in `drop_counts`. An example that `is_exempt` is retained. All are retained if
    `keep_overlap`, or if train_file and dev_file name the same file, which requests a training-set score.
    """
    scored_keys = {
        name: Counter(map(get_key, examples))
        for name, examples in sorted(splits.items())
        if name != "train" and name not in unscored_splits
    }
    all_scored_keys = set[Hashable]().union(*scored_keys.values())
    if not all_scored_keys or not splits.get("train"):
        return {}
    keep_overlap = keep_overlap or (config.train_file is not None and config.train_file == config.dev_file)
    retained = []
    retained_keys = set()
    removed_keys = set()
    for example in splits["train"]:
        key = get_key(example)
        if key not in all_scored_keys:
            retained.append(example)
        elif keep_overlap or is_exempt(example):
            retained.append(example)
            retained_keys.add(key)
        else:
            removed_keys.add(key)
    if removed_count := len(splits["train"]) - len(retained):
        names = " or ".join(name for name, keys in scored_keys.items() if not removed_keys.isdisjoint(keys))
        if not retained:
            raise UserError(
                f"no training examples remain: all are held out, as all {removed_count:,} have an input that is also "
                f"in the {names} split. The train split is empty without them; provide splits with different examples, "
                "or only the training file, from which a dev split is then taken"
            )
        log.warning(f"Dropping {removed_count:,} training examples whose input is also in the {names} split")
        drop_counts[OVERLAP_DROP_REASON] += removed_count
        splits["train"] = retained
    counts = {name: sum(keys[key] for key in retained_keys) for name, keys in scored_keys.items()}
    overlap = {name: count for name, count in counts.items() if count}
    for name, count in overlap.items():
        log.warning(f"{count:,} of {len(splits[name]):,} {name} examples have an input that is also trained on")
    return overlap


def add_overlap(result: Mapping[str, Any], overlap: Overlap | None) -> dict[str, Any]:
    """Return `result` with the key `overlap`, if there is any overlap."""
    return {**result, "overlap": overlap} if overlap else dict(result)

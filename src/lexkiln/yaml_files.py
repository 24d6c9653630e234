"""Loads users' YAML files with PyYAML, but rejects duplicate keys, keeps dates as strings and limits aliases."""

from pathlib import Path
from typing import Any

import yaml

from lexkiln.errors import UserError

MAX_YAML_NODES = 200_000  # with aliases expanded; the largest real recipe lists about 22,000 class names
_TAG_PREFIX = "tag:yaml.org,2002:"


def load_yaml(path: Path, as_text: bool = False) -> Any:
    """Return the document in `path`. If `as_text`, every scalar except null is returned as it was written.

    PyYAML reads `3e-4` as a string; pydantic converts it once the type of the config field is known.
    """
    text_tags = ("timestamp", "int", "float", "bool") if as_text else ("timestamp",)
    try:
        loader = yaml.SafeLoader(path.read_text("utf-8-sig"))
        root = loader.get_single_node()
        if root is None:
            return None
        _normalize_nodes(root, {_TAG_PREFIX + tag for tag in text_tags})
        return loader.construct_document(root)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def _normalize_nodes(root: yaml.Node, text_tags: set[str]) -> None:
    """Retag the scalars that have one of `text_tags` as strings, and reject duplicate keys and oversized documents."""
    pending_nodes = [root]
    node_count = 1
    while pending_nodes:
        node = pending_nodes.pop()
        children = []
        if isinstance(node, yaml.MappingNode):
            _reject_duplicate_keys(node)
            children = [child for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            children = node.value
        elif node.tag in text_tags:
            node.tag = f"{_TAG_PREFIX}str"
        pending_nodes += children
        node_count += len(children)
        if node_count > MAX_YAML_NODES:
            raise ValueError(f"the document has more than {MAX_YAML_NODES:,} values after alias expansion")


def _reject_duplicate_keys(mapping: yaml.MappingNode) -> None:
    seen_keys = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG_PREFIX}merge":
            if key.value in seen_keys:
                raise ValueError(f"duplicate key {key.value} on line {key.start_mark.line + 1}")
            seen_keys.add(key.value)

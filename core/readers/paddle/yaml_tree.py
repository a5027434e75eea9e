"""Parse YAML into dicts, lists and strings. No tag is evaluated and no alias is copied."""

from __future__ import annotations

from typing import Any

MAX_NESTING = 64


def parse_yaml(data: bytes, stop_at_mapping: str = "") -> Any:
    """Scalars stay text, so `1`, `no` and `~` are valid labels. Raise ValueError with the problem.

    Parsing ends early at a mapping under the key `stop_at_mapping`.
    """
    import yaml

    documents: list[Any] = []
    collections: list[Any] = [documents]
    keys: list[str | None] = [None]  # for each open mapping, the key whose value is next
    anchors: dict[str | None, Any] = {}
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # PyYAML can be built without libyaml
    try:
        for event in yaml.parse(data, Loader=loader):
            node: Any
            if isinstance(event, yaml.ScalarEvent):
                node = event.value
            elif isinstance(event, yaml.CollectionStartEvent):
                node = {} if isinstance(event, yaml.MappingStartEvent) else []
                if node == {} and keys[-1] == stop_at_mapping:
                    break
            elif isinstance(event, yaml.AliasEvent):
                if event.anchor not in anchors:
                    raise ValueError(f"is not valid YAML (undefined alias {event.anchor})")
                node = anchors[event.anchor]
            else:
                if isinstance(event, yaml.CollectionEndEvent):
                    collections.pop()
                    keys.pop()
                continue
            anchors[event.anchor] = node
            if isinstance(collections[-1], list):
                collections[-1].append(node)
            elif keys[-1] is None:
                keys[-1] = node if isinstance(node, str) else "?"
            else:
                collections[-1][keys[-1]], keys[-1] = node, None
            if isinstance(event, yaml.CollectionStartEvent):
                if len(collections) > MAX_NESTING:
                    raise ValueError(f"nests past the limit of {MAX_NESTING} levels")
                collections.append(node)
                keys.append(None)
    except yaml.YAMLError as error:
        raise ValueError(f"is not valid YAML ({' '.join(str(error).split())})") from error
    return documents[0] if documents else {}

"""YAML as users write it: every value stays text, and keys are forgiving."""

import re
from pathlib import Path
from typing import Any

import yaml

from .errors import ProfilerError, quoted
from .files import read_text

_MAX_BYTES = 1 << 20


class _Loader(yaml.BaseLoader):
    """This loader keeps values as text, since YAML 1.1 reads 1:9:2 in base 60 and 010 as octal."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key_node, value_node in node.value:
            key = re.sub(r"[- ]", "_", str(self.construct_scalar(key_node)).strip().lower())
            if key in mapping:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {quoted(key)} is repeated", problem_mark=key_node.start_mark
                )
            mapping[key] = self.construct_object(value_node, deep=True)
        return mapping


def read_yaml(path: Path) -> object:
    try:
        return yaml.load(read_text(path, _MAX_BYTES).replace("\xa0", " "), _Loader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise ProfilerError(f"{path}{place}: not valid YAML: {problem}.") from None

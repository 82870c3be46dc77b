"""Tuned JSON, written and read through the same models."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from pydantic import Base64Bytes, BaseModel, Field

from ..backends.registry import backend_of
from ..core.errors import ProfilerError
from ..core.files import refuse_newer
from ..core.json_text import validated
from ..core.target import Target
from ..operations.base import Operation
from ..recipes.config import DEFAULT_CONFIG, Config, parse_config
from .store import Setting, StoredSetting

FORMAT_VERSION = 1


class TunedConfig(BaseModel):
    """A config and what was measured of it."""

    config: dict[str, int | str] = Field(description="`recipe` and its knobs.")
    verified: bool
    runtime_ms: float = Field(gt=0, allow_inf_nan=False)
    gflops: float | None = None
    speedup_vs_default: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    compile_flags: list[str] = []


class TunedEntry(TunedConfig):
    """An operation's winner."""

    operation: str
    function: str = "main"
    mlir: str = ""
    alternatives: list[TunedConfig] = Field(default=[], description="The best of each other form.")
    speedup_vs_default_interval: list[float] | None = None
    speedup_vs_stock: float | None = None
    speedup_vs_stock_interval: list[float] | None = None
    numpy_ms: float | None = None
    is_share_of_model: bool = Field(
        default=False, description="It was not timed alone: `runtime_ms` is its share of a model's."
    )


class TunedTarget(BaseModel):
    backend: str
    arch: str | None = None
    model: str = ""
    features: list[str] = []
    threads: int = 1
    vector_bytes: int = 0
    vector_registers: int = 0
    cache_bytes: list[int] = []
    driver: str = ""
    allocator: str = ""
    caller_scheduling: str = ""


class TunedCalibration(BaseModel):
    """An activation's channels, as little-endian f32 in base64."""

    centres: Base64Bytes
    factors: Base64Bytes
    zero_point: int | None = Field(default=None, ge=0, le=255)


class TunedPart(BaseModel):
    name: str
    precision: str
    calibration: TunedCalibration | None = None


class TunedPrecision(BaseModel):
    """The precision of each part of a model that could be narrowed, in program order."""

    mode: str
    max_error: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    weights_sha256: str = ""
    parts: list[TunedPart]


class TunedDocument(BaseModel):
    """The winners of a run of dispatch-profiler. Later releases may add fields."""

    format_version: int
    iree_version: str = ""
    target: TunedTarget
    timing: str = ""
    entries: list[TunedEntry]
    precision: TunedPrecision | None = None
    read_otherwise: list[str] = Field(
        default=[], description="Operations that were faster in their model when direct, or apart."
    )
    stock_mode: str = Field(
        default="default",
        pattern="^(default|o3|data_tiling)$",
        description="The mode of IREE's in which the rest of the model was fastest.",
    )


def described_target(target: Target) -> TunedTarget:
    return TunedTarget(
        **target.to_dict(),
        driver=target.driver,
        allocator=target.allocator,
        caller_scheduling="batch" if target.threads > 1 else "default",
    )


def tuned_json(
    setting: Setting | StoredSetting,
    entries: Sequence[TunedEntry],
    precision: TunedPrecision | None = None,
    read_otherwise: Collection[str] = (),
    stock_mode: str = "default",
) -> str:
    target = setting.target
    document = TunedDocument(
        format_version=FORMAT_VERSION,
        iree_version=setting.iree_version,
        target=described_target(target),
        timing=setting.method,
        entries=list(entries),
    )
    if precision:
        document.precision = precision
    if read_otherwise:
        document.read_otherwise = sorted(read_otherwise)
    if stock_mode != "default":
        document.stock_mode = stock_mode
    return json.dumps(document.model_dump(mode="json", exclude_unset=True), indent=2) + "\n"


@dataclass(frozen=True)
class Timed:
    config: Config
    runtime_ms: float


@dataclass(frozen=True)
class Entry:
    operation: Operation
    options: tuple[Timed, ...]
    """Only verified configs are options."""


def tuned_document(data: object) -> TunedDocument:
    if isinstance(data, dict):
        refuse_newer("it", data.get("format_version"), FORMAT_VERSION)
    return validated(TunedDocument, data)


def parse_tuned(data: object) -> tuple[Target, list[Entry]]:
    document = tuned_document(data)
    return target_of(document.target), [parse_entry(each) for each in document.entries]


def target_of(stated: TunedTarget) -> Target:
    backend = backend_of(Target(stated.backend, ""))
    target = backend.target(stated.arch, stated.threads, 0)
    if stated.model and target.arch == "host":
        return replace(target, model=stated.model, features=tuple(stated.features))
    if stated.backend == "cuda":
        return replace(target, features=tuple(stated.features))
    return target


def parse_entry(stated: TunedEntry) -> Entry:
    options = {}
    if stated.speedup_vs_default and stated.verified:
        options[DEFAULT_CONFIG] = stated.runtime_ms * stated.speedup_vs_default
    for each in (stated, *stated.alternatives):
        if not isinstance(each.config.get("recipe"), str):
            raise ProfilerError(f"a config of {stated.operation} has no recipe.")
        if each.verified:
            # The winner was raced, so a luckier sample of another must not replace it.
            floor = stated.runtime_ms * (1 if each is stated else 1.001)
            options.setdefault(parse_config(each.config), max(each.runtime_ms, floor))
    return Entry(Operation.parse(stated.operation), tuple(Timed(*item) for item in options.items()))

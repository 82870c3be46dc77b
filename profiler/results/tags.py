"""The columns of a report, and the tags that users add to them."""

from ..core.errors import ProfilerError, quoted

COLUMNS = (
    *("Provider", "op_kind", "Operation", "bytes", "flops", "batch_count", "m", "n", "k"),
    *("lhs", "rhs", "result", "split_k_mode", "split_k_slices"),
    *("Tile config", "Core class", "Instruction class", "Verification", "Runtime(ms)", "GFLOPs"),
    *("Dispatch", "Recipe", "Status", "Reason", "Spread(%)", "Speedup", "Samples", "Batch size"),
    *("Backend", "Arch", "Threads", "Timing", "IREE version"),
    *("Hardware", "Times(ms)", "Reference(ms)"),
)


def parse_tags(text: str) -> dict[str, str]:
    tags: dict[str, str] = {}
    for item in filter(str.strip, text.split(",")):
        key, colon, value = (part.strip() for part in item.partition(":"))
        if not key or not colon:
            raise ProfilerError(
                f"--tags: {quoted(item)} is not key:value, as in --tags=commit:abc."
            )
        if key in COLUMNS or key in tags:
            raise ProfilerError(f"--tags: {quoted(key)} is a column already. Choose another key.")
        tags[key] = value
    return tags

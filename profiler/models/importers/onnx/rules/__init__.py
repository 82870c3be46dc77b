"""Rules that replace ONNX ops, in a file for each family. Importing a file registers its rules."""

from importlib import import_module

# An op's rules are tried in this order, so those that change its types come first.
_FAMILIES = """broadcasting empty halves integers arithmetic attention contrib contrib_attention
    control detection indexing norms pools products quantized quantizing recurrent reductions
    resampling shapes signals windows"""
for _family in _FAMILIES.split():
    import_module(f"{__name__}.{_family}")

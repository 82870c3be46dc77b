"""Layouts are compared with the places that they list, element by element."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from profiler.core.sizes import ranged, value_at, variables_of
from profiler.emitters.layouts import Layout


def places_of(layout, sizes=None):
    places = np.array(value_at(layout.offset, sizes or {}))
    for axis in layout.axes:
        for size, stride in axis:
            steps = np.arange(value_at(size, sizes or {})) * value_at(stride, sizes or {})
            places = np.add.outer(places, steps)
    return places.reshape([value_at(size, sizes or {}) for size in layout.shape])


@st.composite
def views(draw, count):
    """A reshape of `count` elements, which is then sliced, broadcast and transposed."""
    shape = []
    for _ in range(2):
        shape.append(draw(st.sampled_from([n for n in range(1, count + 1) if count % n == 0])))
        count //= shape[-1]
    axes, offset, stride = [[(draw(st.integers(1, 2)), 0)]], 0, 1
    for size in (count, *shape):
        start, step = draw(st.just((0, 1)) | st.tuples(st.integers(0, size - 1), st.integers(1, 3)))
        axes.append([(len(range(start, size, step)), step * stride)])
        offset += start * stride
        stride *= size
    return Layout.of(draw(st.permutations(axes)), offset)


@settings(max_examples=150)
@given(st.data())
def test_a_view_of_a_view_reads_the_same_elements(data):
    inner = data.draw(views(48))
    outer = data.draw(views(places_of(inner).size))
    if both := outer.through(inner):
        np.testing.assert_array_equal(places_of(both), places_of(inner).flat[places_of(outer)])


def test_heads_are_found_through_a_transpose_at_any_length():
    n = ranged("n", 1, 9)
    by_head = Layout.of([[(3, 4)], [(n, 12)], [(4, 1)]])
    second_halves = Layout.of([[(3 * n, 4)], [(2, 1)]], 2)
    both = second_halves.through(by_head)
    assert both == Layout.of([[(3, 4), (n, 12)], [(2, 1)]], 2)
    sizes = {variables_of([n])[0]: 5}
    expected = np.arange(60).reshape(5, 3, 4).transpose(1, 0, 2).reshape(15, 4)[:, 2:]
    np.testing.assert_array_equal(places_of(both, sizes), expected)


def test_a_slice_that_crosses_the_rows_of_a_transpose_has_no_layout():
    transposed = Layout.of([[(3, 1)], [(4, 3)]])
    assert Layout.of([[(2, 1)]], 1).through(transposed) == Layout.of([[(2, 3)]], 3)
    assert Layout.of([[(2, 1)]], 3).through(transposed) is None
    assert Layout.of([[(6, 1)]]).through(transposed) is None

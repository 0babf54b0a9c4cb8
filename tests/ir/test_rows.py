"""A number that code takes for the whole batch becomes each row's own."""

import numpy as np
import pytest
from harness import BATCH, F32, I32, I64, TOKENS, Case, evaluate

from edgellm.errors import UnsupportedError
from edgellm.ir.rows import spread_over_rows


def looked_up(c, x, positions):
    return c.add(x, c.op("index_select", c.weight(F32, 20, 4), positions, axis=0))


def rotated(c, x, positions):
    angles = c.matmul(c.weight(F32, 1, 2, 1), c.reshape(c.widen(positions), (1, 1, TOKENS)))
    angles = c.transpose(c.cat([angles, c.expand(c.weight(F32, 1, 3, 1), (1, 3, TOKENS))], 1))
    return c.mul(x, c.op("cos", c.slice(angles, 2, 1, 4)))


def batch_second(c, x, positions):
    table = c.op("cumsum", c.op("index_select", c.weight(F32, 4, 20), positions, axis=1), axis=0)
    spread = c.expand(c.reshape(c.reduce("sum", table, 0), (TOKENS, 1, 1)), (TOKENS, BATCH, 4))
    return c.add(x, c.transpose(spread, 0, 1))


def graph_of(use):
    c = Case(batch=3, tokens=5)
    past, x = c.input(I32, BATCH, values=(7, 0, 12)), c.input(F32, BATCH, TOKENS, 4)
    graph = c.module_of(use(c, x, c.add(c.iota(TOKENS), c.cast(c.slice(past, 0, 0, 1), I64)))).graphs["main"]
    return c, graph


@pytest.mark.parametrize("use", [looked_up, rotated, batch_second])
def test_each_row_gets_what_it_gets_alone(use):
    (c, graph), sizes = graph_of(use), {"batch": 3, "tokens": 3}
    arrays = c.arrays(sizes)
    rows = [arrays | {name: arrays[name][n : n + 1] for name in ("input0", "input1")} for n in range(3)]
    alone = np.concatenate([evaluate(graph, row, sizes | {"batch": 1})[0] for row in rows])
    assert not np.allclose(evaluate(graph, arrays, sizes)[0], alone)
    assert spread_over_rows(graph, graph.inputs[:1])
    np.testing.assert_allclose(evaluate(graph, arrays, sizes)[0], alone, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "use",
    [
        lambda c, x, positions: c.op("index_select", x, positions, axis=1),
        lambda c, x, positions: c.expand(c.slice(positions, 0, 0, 1), (BATCH * TOKENS,)),
        lambda c, x, positions: positions,
    ],
)
def test_a_use_that_names_no_row_is_refused(use):
    _, graph = graph_of(use)
    with pytest.raises(UnsupportedError, match="compile it with max_batch=1"):
        spread_over_rows(graph, graph.inputs[:1])

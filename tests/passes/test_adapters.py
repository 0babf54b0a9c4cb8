"""Which GEMMs get room for an adapter."""

import numpy as np
from harness import BATCH, F32, TOKENS, Case, evaluate

from edgellm.ir.verify import verify
from edgellm.passes.adapters import add_adapters, projections_of, tables_of
from edgellm.passes.siblings import fuse_siblings


def test_only_plain_projections_get_room_and_the_base_is_unchanged():
    c = Case(batch=2, tokens=3)

    def linear(path, x, outputs=8, owner=None):
        c.module, weight = owner or path, c.weight(F32, outputs, 8)
        y, weight.name = c.op("linear", x, weight, None), f"{path}.weight"
        c.module = "block"
        return y

    x = c.input(F32, BATCH, TOKENS, 8)
    x = c.cat([c.op("relu", linear(f"block.{name}", x, width)) for name, width in (("q", 5), ("k", 3))], 2)
    x = c.reshape(linear("flat", c.reshape(x, (BATCH * TOKENS, 8))), x.shape)
    x = c.transpose(linear("by_token", c.transpose(x, 0, 1)), 0, 1)
    x, c.module = linear("scaled", linear("block.never_called", x, owner="block")), "scaled"
    module = c.module_of(linear("head", c.mul(x, 2)))
    graph, sizes = module.graphs["main"], {"batch": 2, "tokens": 3}
    graph.role, arrays = "decoder", c.arrays(sizes)
    before = evaluate(graph, arrays, sizes)

    assert (fuse_siblings(module), add_adapters(module, 3, 2)) == (1, 2)
    verify(module)
    assert {path: place[2:] for path, place in projections_of(module).items()} == {
        "block.q": (slice(0, 8), slice(0, 5)),
        "block.k": (slice(8, 16), slice(5, 8)),
        "flat": (slice(0, 8), slice(0, 8)),
    }
    arrays |= {table.name: np.ones(table.shape, np.float32) for table in tables_of(module)}
    after = evaluate(graph, arrays | {"adapter": np.array([0, 2], np.int32)}, sizes)
    assert np.isclose(after, before, atol=1e-6)[0].all((1, 2)).tolist() == [True, False]

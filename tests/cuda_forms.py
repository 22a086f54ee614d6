"""The graphs that would be given to CUDA, and the types of their nodes."""

import onnx
import pytest

from recurra.catalog.catalog import Catalog
from recurra.catalog.local import LIMITS
from recurra.runtime.cuda import gather_scatter
from recurra.runtime.session import Graph
from recurra.store.store import Store
from support import ROOT, bound_device


def every_graph(store):
    """(model, session) for the tests' models, the starters, every stored format and the movers."""
    made, start = [], Graph.__init__

    def noting(graph, model, device):
        for number, node in enumerate(model.graph.node):
            node.name = f"node {number}"
        start(graph, model, device)
        made.append((model, graph))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Graph, "__init__", noting)
        gather_scatter.GatherScatter(bound_device())
        for one in [
            store,
            Store(ROOT / "models"),
            *map(Store, (ROOT / "tests/formats").glob("*/")),
        ]:
            catalog = Catalog(one, bound_device(), LIMITS)
            for name in one.names():
                catalog.get(name)
    return made


def typed_nodes(model):
    """Each node, those of loops too, with the type of each of its schema's type parameters."""
    opset = next(one.version for one in model.opset_import if not one.domain)

    def walk(graph, outer):
        values = [*graph.input, *graph.output, *graph.value_info]
        types = outer | {one.name: one.data_type for one in graph.initializer}
        types |= {one.name: one.type.tensor_type.elem_type for one in values}
        for node in graph.node:
            schema, bound = onnx.defs.get_schema(node.op_type, opset, node.domain), set()
            for names, formals in (node.input, schema.inputs), (node.output, schema.outputs):
                for at, name in enumerate(names):
                    if name:
                        kind = onnx.TensorProto.DataType.Name(types[name]).lower()
                        bound.add((formals[min(at, len(formals) - 1)].type_str, kind))
            yield node, bound
            for attribute in node.attribute:
                yield from walk(attribute.g, types)

    return walk(onnx.shape_inference.infer_shapes(model).graph, {})

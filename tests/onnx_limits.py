"""The limits of runtimes that the tests do not install, checked on the exported graph itself."""

import onnx_ir

TOP_K_LIMIT = 3840  # TensorRT's
WITHOUT_FLOAT64 = {"Cos", "Tan", "Acos", "Asin", "Atan"}  # in ONNX Runtime 1.20 to 1.24


def assert_is_portable(proto):
    for node in onnx_ir.from_proto(proto).graph.all_nodes():
        if node.op_type in WITHOUT_FLOAT64:
            assert node.outputs[0].dtype in (onnx_ir.DataType.FLOAT, onnx_ir.DataType.FLOAT16), node
        if node.op_type == "TopK":
            count = node.outputs[0].shape[node.attributes.get_int("axis", -1)]
            assert not isinstance(count, int) or count <= TOP_K_LIMIT, node

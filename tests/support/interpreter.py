"""Runs Triton kernels on the CPU, in Triton's interpreter, with the repairs that fla's need.

The repairs change Triton for the whole process, so each use takes a process of its own.
"""

import ast
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def interpreted(function, *arguments):
    """The function's result, from a process where Triton interprets its kernels."""
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported.
    try:
        return in_fresh_process(_repaired, function, *arguments)
    finally:
        del os.environ["TRITON_INTERPRET"]


def _repaired(function, *arguments):
    from triton.runtime import interpreter

    warnings.filterwarnings("ignore", "Triton is not supported")
    np.seterr(all="ignore")  # Kernels compute masked lanes too.
    _compute_bfloat16_as_numbers(interpreter)
    _make_scalars_tensors(interpreter)
    _patch_the_language_once(interpreter)
    _take_the_largest_tiles()
    _invert_as_on_a_gpu()
    return function(*arguments)


def _compute_bfloat16_as_numbers(interpreter):
    """The interpreter stores bf16 in uint16. It does arithmetic on the bits, and never rounds."""
    import triton.language as tl

    handle, builder = interpreter.TensorHandle, interpreter.interpreter_builder

    def widened(value):
        if not isinstance(value, handle) or value.dtype.scalar != tl.bfloat16:
            return value
        return handle(torch.tensor(value.data).view(torch.bfloat16).float().numpy(), tl.float32)

    def rounded(value):
        bits = torch.tensor(value.data).to(torch.bfloat16).view(torch.uint16)
        return handle(bits.numpy(), tl.bfloat16)

    def in_float32(operation):
        def run(first, *rest):
            result = operation(widened(first), *map(widened, rest))
            if first.dtype.scalar == tl.bfloat16 and result.data.dtype == np.float32:
                return rounded(result)
            return result

        return run

    def cast(value, to, _rounding=None):
        value = widened(value)
        return rounded(value) if to.scalar == tl.bfloat16 else plain_cast(value, to)

    plain_cast, plain_dot = builder.cast_impl, builder.create_dot
    builder.cast_impl = builder.create_fp_to_fp = cast
    builder.create_dot = lambda *operands: plain_dot(*map(widened, operands))
    builder.binary_op, builder.unary_op = map(in_float32, (builder.binary_op, builder.unary_op))


def _make_scalars_tensors(interpreter):
    """Once compiled, float arguments and loop indices are tensors, and kernels call `.to` on them.

    The interpreter makes a tensor of whatever is assigned, so each is assigned to itself.
    """

    def reassign(name, at):
        return ast.copy_location(ast.parse(f"{name} = {name}").body[0], at)

    class Transformer(interpreter.ASTTransformer):
        def visit_For(self, loop):
            if ast.unparse(loop.iter.func) != "tl.static_range":
                loop.body.insert(0, reassign(loop.target.id, loop))
            return self.generic_visit(loop)

    def convert(argument):
        if isinstance(argument, float):
            return interpreter.interpreter_semantic.to_tensor(argument)
        return plain_convert(argument)

    plain_convert = interpreter._implicit_cvt
    interpreter._implicit_cvt = convert
    interpreter.FunctionRewriter.ast_transformer = Transformer()


def _patch_the_language_once(interpreter):
    """The interpreter swaps in all its builtins at each call, which takes most of its time."""
    plain_patch, seen = interpreter._patch_lang, set()

    def patch(function):
        if function.__module__ not in seen:
            seen.add(function.__module__)
            plain_patch(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch


def _take_the_largest_tiles():
    """Nothing can be timed here, and large tiles make for few programs."""
    from triton.runtime.autotuner import Autotuner

    def largest(tuner, arguments):
        configs = plain_prune(tuner, arguments)
        return [max(configs, key=lambda config: sum(config.kwargs.values()))]

    plain_prune = Autotuner.prune_configs
    Autotuner.prune_configs = largest
    Autotuner._bench = lambda *_, **__: 0
    os.environ["FLA_CACHE_RESULTS"] = "0"


def _invert_as_on_a_gpu():
    """Without tensor cores, fla would invert each chunk's triangle by another algorithm."""
    import triton.language as tl
    from fla.ops.gated_delta_rule import chunk_fwd_intra

    chunk_fwd_intra.USE_RECURSIVE_DOUBLING = tl.constexpr(True)

"""Triton's interpreter, made quick enough for the parity suite and strict about memory.

Every access must lie in a tensor of the launch, and no two programs may write the same address.
"""

import dataclasses
import operator

import numpy as np
import torch
from torch.utils._pytree import tree_leaves


def _remember_types(interpreter):
    """Triton builds each value's type anew, which takes a third of the interpreter's time."""
    tensor, block_type = interpreter.tl.tensor, interpreter.tl.block_type
    make_tensor, make_type, find_dtype = tensor.__init__, block_type.__init__, interpreter._get_np_dtype
    tensors, types, dtypes = {}, {}, {}

    def new_tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    def new_type(self, element_ty, shape):
        key = element_ty.name, *map(operator.index, shape)
        if key not in types:
            make_type(self, element_ty, shape)
            types[key] = vars(self).copy()
        vars(self).update(types[key])

    def numpy_dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = find_dtype(type)
        return dtypes[type.name]

    tensor.__init__, block_type.__init__, interpreter._get_np_dtype = new_tensor, new_type, numpy_dtype


def install():
    from triton.runtime import interpreter

    _remember_types(interpreter)
    builder = interpreter.interpreter_builder
    # These checks triple the cost of integer arithmetic, and outside debug mode nothing reads them.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # A GPU's minimum, maximum and clamp return the other operand for NaN.
    builder.create_minnumf = lambda a, b: builder.binary_op(a, b, np.fmin)
    builder.create_maxnumf = lambda a, b: builder.binary_op(a, b, np.fmax)
    builder.create_clampf = lambda x, low, high, _: builder.create_minnumf(builder.create_maxnumf(x, low), high)
    multiply = builder.create_dot

    def truncated(x):
        return interpreter.TensorHandle((x.data.view(np.int32) & -0x2000).view(np.float32), x.dtype)

    def as_tensor_cores(a, b, sums, precision, *others):
        # In TF32 they ignore an operand's low 13 bits.
        if precision.name == "TF32" and a.data.dtype == np.float32:
            a, b = truncated(a), truncated(b)
        return multiply(a, b, sums, precision, *others)

    builder.create_dot = as_tensor_cores
    launch, load, store = interpreter.GridExecutor.__call__, builder.create_masked_load, builder.create_masked_store
    extents, writes, patched = [], [], set()

    def checked_launch(executor, *arguments, **options):
        storages = [x.untyped_storage() for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
        spans = sorted({(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages})
        extents[:] = np.array([(0, 0), *spans], dtype=np.uint64).T
        writes.clear()
        patched.clear()
        launch(executor, *arguments, **options)
        if writes:
            addresses = np.concatenate([written for _, written in writes])
            programs = np.concatenate([np.full(len(written), program) for program, written in writes])
            order = addresses.argsort(kind="stable")
            is_shared = (np.diff(addresses[order]) == 0) & (np.diff(programs[order]) != 0)
            assert not is_shared.any(), f"two programs of {executor.fn.__name__} write the same address"

    def inside(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        starts, ends = extents
        assert (addresses < ends[starts.searchsorted(addresses, "right") - 1]).all(), "an access outside all tensors"
        return addresses

    def checked_load(pointers, mask, *others, **options):
        inside(pointers, mask)
        return load(pointers, mask, *others, **options)

    def checked_store(pointers, value, mask, *others, **options):
        writes.append((builder.grid_idx[0], inside(pointers, mask)))
        return store(pointers, value, mask, *others, **options)

    def call(function, *arguments, **options):
        # Triton patches its language anew on every call of a helper, which takes most of the time.
        namespace = function.fn.__module__.partition(".")[0]
        if namespace not in patched:
            patched.add(namespace)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*arguments, **options)

    interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__ = checked_launch, call
    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store

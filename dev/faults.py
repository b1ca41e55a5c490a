"""The faults that mutate.py plants."""

# Its name, words in the names of the tests to try first, some source, and what replaces the first
# occurrence of that.
Fault = tuple[str, str, str, str]

FAULTS: dict[str, list[Fault]] = {
    "gemskit.py": [
        ("every call goes to aten", "known", 'if route == "kernel" and (plan', "if False and (plan"),
        ("plans ignore strides", "cached", "tensor.shape, tensor.stride(), ", "tensor.shape, "),
        ("plans ignore the op", "cached", "key: tuple = (name,)", "key: tuple = ()"),
        ("plans ignore an option's type", "cached", ", *map(type, option)", ""),
        ("negated views are not resolved", "cached", " or tensor.is_neg()", ""),
        ("out may overlap an input", "out_of", "if -source.nbytes() <", "if False and 0 <"),
        ("a strided out is filled as dense", "out_of", "out.is_contiguous() and ", ""),
        ("no broadcast of the first input", "kunlunxin addmv path", "if self.broadcast is not None:", "if False:"),
        ("the ratio comes from the sizes alone", "known upsample", "if scales is None:\n        ratio", "if True:\n        ratio"),
        ("a negative step is off by one", "known slice", '-1 - _integer("start"', '-_integer("start"'),
        ("a bound does not wrap", "matches_aten slice_backward-float32", "max(bound + length, 0) if", "0 if"),
        ("addmv's gradient forgets alpha", "gradients addmv", "grad), 0, alpha)", "grad), 0, 1)"),
        ("a second derivative lacks a term", "gradients softmax_backward", " - dy * (grad * y).sum(dim, True)", ""),
        ("log_softmax's second derivative has the wrong sign", "gradients log_", "of_y = -weighted", "of_y = weighted"),
        ("log_softmax has softmax's gradient", "gradients log_", 'f"{ctx.op.name}_backward"', '"softmax_backward"'),
        ("aten serves log_softmax by softmax", "known aten log_", "_softmax, torch.log_softmax)", "_softmax, torch.softmax)"),
        ("a dim out of range wraps", "bad_input", "if not -rank <= dim < rank:", "if False:"),
    ],
    "kernels_nvidia.py": [
    ],
    "kernels_kunlunxin.py": [
        ("dropped store mask", "known", "values, lanes < count)", "values)"),
        ("lost -inf guard", "known", 'tl.where(risen == -float("inf"), 0.0, risen)', "risen"),
        ("log_softmax is the log of softmax", "path log_softmax", "(x - top) - tl.log(total)", "tl.log(tl.exp(x - top) / total)"),
        ("log_softmax adds the maximum back too early", "path log_softmax", "(x - top) - tl.log(total)", "x - (top + tl.log(total))"),
        ("log_softmax's backward sums only its last tile", "path log_softmax_backward", "totals += dy\n", "totals = dy\n"),
        ("wrong column stride", "path addmv", "col * rows + row", "col * ROWS + row"),
        ("half-precision sum", "overlapping_half", "dx += tl.where((last + 1 > back) & (k < size), dy.to(tl.float32), 0.0)", "dx = (dx + tl.where((last + 1 > back) & (k < size), dy, 0.0)).to(dy.dtype).to(tl.float32)"),
        ("a gather is not clamped", "known upsample", "tl.minimum(first_reader + reader, outputs - 1)", "first_reader + reader"),
        ("positions before a slice are filled", "known slice", "p == start + k * step", "p <= start + k * step"),
        ("a window too few", "path unfold", "min(triton.cdiv(size, step), windows)", "min(size // step, windows)"),
    ],
    "kernels_spacemit.py": [
        ("the last tiles are dropped", "known", "tl.cdiv(tiles, tl.num_programs(0))", "tiles // tl.num_programs(0)"),
        ("wrong batch stride", "path softmax 16]", "band // bands * length * rows", "band // bands * rows"),
        ("log_softmax is the log of softmax", "known log_", "(x - top) - tl.log(total)", "tl.log(tl.exp(x - top) / total)"),
        ("log_softmax adds the maximum back too early", "known log_", "(x - top) - tl.log(total)", "x - (top + tl.log(total))"),
        ("log_softmax's backward takes exp in half precision", "path log_softmax_backward", "dy - tl.exp(y) * total", "dy - tl.exp(y).to(tl.float16) * total"),
        ("dropped column mask", "path addmv", "(row[:, None] < rows) & (col < cols)", "row[:, None] < rows"),
        ("a run is one too long", "path upsample", "readers > reader", "readers + 1 > reader"),
        ("the first window counts twice", "known unfold", "last + 1 > back", "last + 2 > back"),
        ("half-precision product", "path addmv", "totals += mat * tl.load(vec_ptr + col, col < cols, 0.0).to(tl.float32)", "totals += mat.to(vec_ptr.dtype.element_ty) * tl.load(vec_ptr + col, col < cols, 0.0)"),
    ],
}  # fmt: skip

"""Readers of other tools' layouts. Each keeps the codes as they are, and gives a `Weight`.

All but `gguf`, which needs the package of that name, need torch. Each has
`read(tensors, config, name="")`: one layer's tensors by their names after the layer's, the
checkpoint's `quantization_config`, and the layer's name, for configs that tell layers apart. Each
lists as `MEMBERS` the tensors that it reads. Those whose configs can describe other layouts have
`check(config, name="")`, which refuses them with no tensors. `wants_fp8_x(config)`, where there is
one, tells whether the 4-bit weights were made for `quantize_x="fp8"`.

`mxfp4` and `modelopt` also have `read_stack(tensors, config, name="", interleaved=False)`, for
experts that are saved together. With `interleaved`, the even rows, which are the gate's, go first.
"""

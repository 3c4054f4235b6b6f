"""Passes from graph to graph. `pipeline` has their order.

A fused step rounds as its op would, so elementwise results keep their bits.

- `constants` computes constant values of up to 64 KiB on the CPU.
- `simplifying` drops ops that do nothing or repeat, and moves zero padding into its convolution.
- `picking` finds cross entropy.
- `weighing` finds weighted sums of samples and their gradients, and runs them as `ops.weighted`.
- `splats` makes one splat of those that a loop adds up for one image.
- `channels` takes apart a convolution of a few channels whose results are used one by one.
- `filters` finds the small filters that a stencil should run, through `descriptions` and `shifts`.
- `layout` asks for channels last around dense convolutions.
- `inlining` stores an elementwise value only where `storing` finds that this moves fewer bytes
  than computing it again. The rest become parts of a `Map`, or the prologue of a reduction or of a
  sampler's grid or `dout`.
- `stencils` joins like filters, the maps on both sides of them and the sums of those.
- `merging` joins maps of one shape that share tensors, and moves a short map into the stores of a
  convolution, matrix product, sampler or random draw.
- `samples` moves several samplers into the map that combines them.
- `batching` gathers like maps at the graph's two ends, such as casts and updates of parameters,
  into a launch for each 32. WebGPU has too few buffers, and launches each.
"""

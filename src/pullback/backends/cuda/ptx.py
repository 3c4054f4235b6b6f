"""Spells the instructions that CUDA C++ has only as inline PTX."""

from collections.abc import Sequence

from pullback.backends.scalarize import Lanes, ScalarEmitter
from pullback.dtypes import DType, bfloat16, float16, float32, uint32
from pullback.lang.instructions import Access, Instruction, Register

_TYPES = {bfloat16: "bf16", float16: "f16", float32: "tf32"}

Operands = Sequence[tuple[str, Lanes]]
"""Each is a constraint, and the expressions that it applies to."""


def _shared_address(access: Access, index: Lanes) -> tuple[str, Lanes]:
    memory = access.memory
    start = f"(unsigned)__cvta_generic_to_shared(m{memory.id})"
    return "r", [f"{start} + (unsigned){index[0]} * {memory.dtype.itemsize}"]


def _descriptor(index: Lanes, access: Access, panel: int) -> str:
    """Of a `warpgroup.Matrix`: its address and two strides, in units of 16 bytes, and a swizzle."""
    itemsize = access.memory.dtype.itemsize
    start = f"((unsigned)__cvta_generic_to_shared(m{access.memory.id}) >> 4 & 0x3fff)"
    low = f"{start} + (unsigned){index[0]} / {16 // itemsize} + {panel * itemsize // 16 << 16}u"
    return f"{1 << 62 | 1024 // 16 << 32}ull | ({low})"


def rounded_pairs(x: Lanes, dtype: DType) -> Lanes:
    """Words of a half type, each rounded from two floats by one instruction."""
    return [f"to_{dtype}x2({low}, {high})" for low, high in zip(x[::2], x[1::2], strict=True)]


def widened_pairs(words: Lanes, dtype: DType) -> Lanes:
    """The two floats in each word of a half type."""
    if dtype is float16:
        return [f"from_float16({word} >> {shift})" for word in words for shift in (0, 16)]
    return [f"__uint_as_float({word} {half})" for word in words for half in ("<< 16", "& ~0xffffu")]


class PtxEmitter(ScalarEmitter):
    def start(self, access: Access) -> str:
        origin = access.origin
        return f"m{access.memory.id}" if origin is None else self.values[origin.id][0]

    def ptx(
        self, template: str, outputs: Operands = (), inputs: Operands = (), *, pure: bool = False
    ) -> None:
        """One instruction. `{0}` stands for the registers of the first operand, and so on."""
        numbered, start = [], 0
        for _, lanes in (*outputs, *inputs):
            numbered.append(", ".join(f"%{start + lane}" for lane in range(len(lanes))))
            start += len(lanes)
        written, read = (
            ", ".join(f'"{constraint}"({x})' for constraint, lanes in side for x in lanes)
            for side in (outputs, inputs)
        )
        text = f'"{template.format(*numbered)};" : {written} : {read}'
        self.line(f"asm({text});" if pure else f'asm volatile({text} : "memory");')

    def emit_to_words(self, instruction: Instruction, x: Lanes) -> Lanes:
        if instruction.detail is not float32:
            return self.named(instruction, rounded_pairs(x, instruction.detail))
        words = self.zeros(instruction)
        for word, value in zip(words, x, strict=True):
            self.ptx("cvt.rna.tf32.f32 {0}, {1}", [("=r", [word])], [("f", [value])], pure=True)
        return words

    def emit_from_words(self, instruction: Instruction, words: Lanes) -> Lanes:
        return self.named(instruction, widened_pairs(words, instruction.detail))

    def emit_load_words(self, load: Instruction, index: Lanes, mask: Lanes | None = None) -> Lanes:
        assert load.result is not None
        return self.load_words(load.detail, index[0], load.result.lanes, mask)

    def load_words(self, access: Access, index: str, count: int, mask: Lanes | None) -> Lanes:
        words = [self.define(uint32, "0", mutable=True) for _ in range(count)]
        pack, name = f"const Pack<unsigned, {count}>", self.fresh_name()
        with self.masked(mask, 0):
            self.line(f"{pack} {name} = *({pack}*)({self.start(access)} + {index});")
            for lane, word in enumerate(words):
                self.line(f"{word} = {name}.at[{lane}];")
        return words

    def emit_store_words(
        self, store: Instruction, index: Lanes, words: Lanes, mask: Lanes | None = None
    ) -> None:
        with self.masked(mask, 0):
            self.store_words(store.detail, index[0], words)

    def store_words(self, access: Access, index: str, words: Lanes) -> None:
        pack = f"Pack<unsigned, {len(words)}>"
        self.line(f"*({pack}*)({self.start(access)} + {index}) = {pack}{{{{{', '.join(words)}}}}};")

    def emit_copy_async(
        self, copy: Instruction, index: Lanes, start: Lanes, mask: Lanes | None = None
    ) -> None:
        shared, source, nbytes, cached = copy.detail
        read = f"{mask[0]} ? {nbytes}u : 0u" if mask else self.literal(nbytes, uint32)
        self.ptx(
            f"cp.async.{'ca' if cached else 'cg'}.shared.global [{{0}}], [{{1}}], {nbytes}, {{2}}",
            inputs=[
                _shared_address(shared, index),
                ("l", [f"{self.start(source)} + {start[0]}"]),
                ("r", [read]),
            ],
        )

    def emit_commit_copies(self, _: Instruction) -> None:
        self.ptx("cp.async.commit_group")

    def emit_wait_for_copies(self, wait: Instruction) -> None:
        self.ptx(f"cp.async.wait_group {wait.detail}")

    def emit_load_matrices(self, load: Instruction, index: Lanes) -> Lanes:
        (shared, transposed), words = load.detail, self.zeros(load)
        shape = f"m8n8.x{len(words)}{'.trans' if transposed else ''}"
        template = f"ldmatrix.sync.aligned.{shape}.shared.b16 {{{{{{0}}}}}}, [{{1}}]"
        self.ptx(template, [("=r", words)], [_shared_address(shared, index)])
        return words

    def emit_mma(self, product: Instruction, a: Lanes, b: Lanes, sums: Lanes) -> Lanes:
        dtype, result = product.detail, self.zeros(product)
        depth, name = len(b) * 16 // dtype.itemsize, _TYPES[dtype]
        template = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{name}.{name}.f32 "
        template += "{{{0}}}, {{{1}}}, {{{2}}}, {{{3}}}"
        self.ptx(template, [("=f", result)], [("r", a), ("r", b), ("f", sums)])
        return result

    def emit_store_matrices(self, store: Instruction, index: Lanes, words: Lanes) -> None:
        shared, transposed = store.detail
        shape = f"m8n8.x{len(words)}{'.trans' if transposed else ''}"
        template = f"stmatrix.sync.aligned.{shape}.shared.b16 [{{0}}], {{{{{{1}}}}}}"
        self.ptx(template, inputs=[_shared_address(shared, index), ("r", words)])

    def emit_publish(self, _: Instruction) -> None:
        self.ptx("fence.proxy.async.shared::cta")

    def emit_begin_products(self, begin: Instruction) -> None:
        self.ptx("wgmma.fence.sync.aligned", self._held(begin.detail))

    def emit_group_product(self, product: Instruction, a: Lanes, b: Lanes) -> None:
        matrices, sums, adds = product.detail
        dtype = matrices[0][0].memory.dtype
        name, shape = _TYPES[dtype], f"m64n{2 * sums.lanes}k{32 // dtype.itemsize}"
        template = f"wgmma.mma_async.sync.aligned.{shape}.f32.{name}.{name} "
        is_held = len(matrices) == 1
        template += "{{{0}}}, " + ("{{{1}}}" if is_held else "{1}") + f", {{2}}, {int(adds)}, 1, 1"
        if dtype is not float32:
            template += "".join(f", {int(panel > 0)}" for _, panel in matrices)
        first = ("r", a) if is_held else ("l", [_descriptor(a, *matrices[0])])
        self.ptx(template, self._held([sums]), [first, ("l", [_descriptor(b, *matrices[-1])])])

    def emit_commit_products(self, _: Instruction) -> None:
        self.ptx("wgmma.commit_group.sync.aligned")

    def emit_wait_for_products(self, wait: Instruction) -> None:
        sums, pending = wait.detail
        self.ptx(f"wgmma.wait_group.sync.aligned {pending}", self._held(sums))

    def _held(self, variables: Sequence[Register]) -> Operands:
        """As operands that are read and written, so that no use moves across the instruction."""
        return [("+f", self.values[variable.id]) for variable in variables]

"""The body of a CUDA kernel. Indices are 32 bits wide, and what has no op in MLIR is inline PTX."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import cast

from ..core.sizes import Polynomial, Size, Variable
from .builder import Index, variable
from .loops import Values
from .vectors import Buffer, Vectors, vector_type

WORD = "i32"
"""The type of a register, whatever it holds."""
_MMA = {
    "f16": "m16n8k16.row.col.f32.f16.f16.f32",
    "bf16": "m16n8k16.row.col.f32.bf16.bf16.f32",
    "tf32": "m16n8k8.row.col.f32.tf32.tf32.f32",
    "i8": "m16n8k32.row.col.s32.s8.s8.s32",
}
TENSOR_CORE_TYPES = tuple(_MMA)


class DeviceBuffer(Buffer):
    @property
    def type(self) -> str:
        """Without a layout, IREE would drop the binding's offset."""
        return super().type.replace(">", ", strided<[1], offset: ?>>")


class Ptx(Vectors):
    index_type = WORD
    # LLVM would unroll the main loop, and run out of registers.
    loop_end = "} {loop_annotation = #llvm.loop_annotation<unroll = <disable = true>>}"

    def __init__(self, buffers: Sequence[Buffer], sizes: Sequence[Variable]) -> None:
        """`sizes` are the dynamic ones, which the kernel is given."""
        super().__init__("f32", 4)
        for each in sizes:
            self._indices[Polynomial.of(each)] = self.value(
                "size", f"arith.index_cast {each.name} : index to i32"
            )
        self._addresses = {each.name: self._address_of(each) for each in buffers}
        self.thread, self.block = self._special("thread_id"), self._special("block_id")
        self.warp, self.lane = self.digits(self.thread, (0, 32))

    def _special(self, name: str) -> Index:
        wide = self.value(name, f"gpu.{name} x")
        return variable(self.value(name, f"arith.index_cast {wide} : index to i32"))

    def _address_of(self, buffer: Buffer) -> str:
        base, offset = self.fresh("base"), self.fresh("offset")
        self.line(
            f"{base}, {offset}, {self.fresh('unused')}, {self.fresh('unused')} = "
            f"memref.extract_strided_metadata {buffer.name} : {buffer.type} -> "
            f"memref<{buffer.element}>, index, index, index"
        )
        start = self.value(
            "start",
            f"memref.extract_aligned_pointer_as_index {base} : memref<{buffer.element}> -> index",
        )
        start, offset = (
            self.value("wide", f"arith.index_castui {each} : index to i64")
            for each in (start, offset)
        )
        return self._advanced(start, offset, element_bytes(buffer))

    def _advanced(self, address: str, count: str, size: int) -> str:
        step = self.value(
            "bytes", f"arith.muli {count}, {self.constant('size', f'{size} : i64')} : i64"
        )
        return self.value("address", f"arith.addi {address}, {step} : i64")

    def widened(self, index: Index) -> str:
        return self.value("wide", f"arith.extui {self.index(index)} : i32 to i64")

    def advanced(self, address: str, byte_count: Index) -> str:
        return self._advanced(address, self.widened(byte_count), 1)

    def aligned_address(self, buffer: Buffer, alignment: int) -> str:
        """The first address in a buffer that is a multiple of `alignment`."""
        past = self.advanced(self._address_of(buffer), alignment - 1)
        mask = self.constant("mask", f"{-alignment} : i64")
        return self.value("address", f"arith.andi {past}, {mask} : i64")

    def address(self, buffer: Buffer, at: Index) -> str:
        """The constant part is added last, so that it can go into the instruction."""
        fixed = at if isinstance(at, int) else at.offset
        varying = self.widened(at - fixed)
        address = self._advanced(self._addresses[buffer.name], varying, element_bytes(buffer))
        return self._advanced(
            address, self.constant("fixed", f"{fixed} : i64"), element_bytes(buffer)
        )

    def shared(self, size: int, alignment: int = 16) -> Index:
        """The address of so many bytes of shared memory. IREE aligns it to 16."""
        kind = f"memref<{size + alignment - 16}xi8, #gpu.address_space<workgroup>>"
        memory = self.value("shared", f"memref.alloc() alignment = 16 : {kind}")
        start = self.value(
            "start", f"memref.extract_aligned_pointer_as_index {memory} : {kind} -> index"
        )
        address = variable(self.value("start", f"arith.index_cast {start} : index to i32"))
        return address if alignment == 16 else self.ceil_divide(address, alignment) * alignment

    def digits(self, index: Index, sizes: Sequence[Size]) -> list[Index]:
        """Split a linear index into coordinates. The first size is not needed, and may be 0."""
        found: list[Index] = []
        for size in reversed(sizes[1:]):
            found.insert(0, self.remainder(index, size))
            index = self.divide(index, size)
        return [index, *found]

    def remainder(self, index: Index, divisor: Size) -> Index:
        if isinstance(index, int) and isinstance(divisor, int):
            return index % divisor
        return 0 if divisor == 1 else variable(self._binary("remui", index, divisor))

    def xor(self, left: Index, right: Index) -> Index:
        return variable(self._binary("xori", left, right))

    def uniform(self, index: Index) -> Index:
        """Shows ptxas that a whole warp has this index, so that it can use uniform registers."""
        return variable(self.asm("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", 1, [self.index(index)])[0])

    def when_equal(self, left: Index, right: Index) -> AbstractContextManager[None]:
        operands = f"{self.index(left)}, {self.index(right)}"
        return self.nested(f"scf.if {self.value('equal', f'arith.cmpi eq, {operands} : i32')} {{")

    def first_lane(self) -> AbstractContextManager[None]:
        """Run the body in one thread of each warp."""
        return self.when(self.lane, 1)

    def all_below(self, pairs: Iterable[tuple[Index, Index]]) -> str:
        """Whether each index is less than its limit."""
        holds = self.constant("always", "true")
        for pair in pairs:
            holds = self.value("holds", f"arith.andi {holds}, {self.is_less(*pair)} : i1")
        return holds

    def if_so(self, holds: str, chosen: str, otherwise: str, kind: str = WORD) -> str:
        return self.value("v", f"arith.select {holds}, {chosen}, {otherwise} : {kind}")

    def _pointer(self, buffer: Buffer | None, at: Index) -> tuple[str, str]:
        address, kind, space = (
            (self.address(buffer, at), "i64", 1) if buffer else (self.index(at), WORD, 3)
        )
        pointer = f"!llvm.ptr<{space}>"
        return self.value("pointer", f"llvm.inttoptr {address} : {kind} to {pointer}"), pointer

    def read(self, buffer: Buffer | None, at: Index, count: int, element: str = "") -> str:
        """Elements that are aligned to their whole size. Without a buffer, `at` is in shared
        memory."""
        (pointer, kind), element = (
            self._pointer(buffer, at),
            element or cast(Buffer, buffer).element,
        )
        alignment = min(16, count * element_bytes(element))
        return self.value(
            "v",
            f"llvm.load {pointer} <alignment = {alignment}> : {kind} -> "
            f"{vector_type(count, element)}",
        )

    def write(
        self, vector: str, buffer: Buffer | None, at: Index, count: int, element: str
    ) -> None:
        (pointer, kind), alignment = (
            self._pointer(buffer, at),
            min(16, count * element_bytes(element)),
        )
        self.line(
            f"llvm.store {vector}, {pointer} <alignment = {alignment}> : "
            f"{vector_type(count, element)}, {kind}"
        )

    def read_if(self, holds: str, buffer: Buffer, at: Index, count: int) -> str:
        """Read if the condition holds, and else give zeros."""
        inside = variable(self.if_so(holds, self.index(at), self.index(0)))
        loaded, zeros = self.read(buffer, inside, count), self.zeros(count, buffer.element)
        return self.if_so(holds, loaded, zeros, vector_type(count, buffer.element))

    def joined(self, scalars: Sequence[str], element: str = WORD) -> str:
        return self.value(
            "v", f"vector.from_elements {', '.join(scalars)} : {vector_type(len(scalars), element)}"
        )

    def element(self, vector: str, place: int, count: int, element: str = WORD) -> str:
        return self.value(
            "s", f"vector.extract {vector}[{place}] : {element} from {vector_type(count, element)}"
        )

    def asm(
        self,
        text: str,
        results: int = 0,
        words: Sequence[str] = (),
        wide: Sequence[str] = (),
        *,
        tied: int = 0,
    ) -> Values:
        """`$0` and on are the results, the words, and the 64-bit operands. The first `tied` words
        are in the results' registers."""
        constraints = ["=r"] * results + [*map(str, range(tied))] + ["r"] * (len(words) - tied)
        constraints += ["l"] * len(wide) + ["~{memory}"]
        returned = (
            f"!llvm.struct<({', '.join([WORD] * results)})>"
            if results > 1
            else WORD
            if results
            else "()"
        )
        types = ", ".join([WORD] * len(words) + ["i64"] * len(wide))
        call = (
            f'llvm.inline_asm has_side_effects "{text}", "{",".join(constraints)}" '
            f"{', '.join([*words, *wide])} : ({types}) -> {returned}"
        )
        if not results:
            self.line(call)
            return []
        whole = self.value("r", call)
        if results == 1:
            return [whole]
        return [
            self.value("r", f"llvm.extractvalue {whole}[{place}] : {returned}")
            for place in range(results)
        ]

    def copy_async(self, to: Index, buffer: Buffer, at: Index, size: int, holds: str) -> None:
        """Bytes into shared memory: the buffer's if the condition holds, and else zeros."""
        valid = self.if_so(holds, self.index(size), self.index(0))
        text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$2], {size}, $1;"
        self.asm(text, 0, [self.index(to), valid], [self.address(buffer, at)])

    def commit_copies(self) -> None:
        self.asm("cp.async.commit_group;")

    def wait_for_copies(self, groups_left: int) -> None:
        self.asm(f"cp.async.wait_group {groups_left};")

    def barrier(self) -> None:
        self.line("nvvm.barrier")

    def cluster_barrier(self) -> None:
        self.asm("barrier.cluster.arrive; barrier.cluster.wait;")

    def warp_barrier(self) -> None:
        self.asm("bar.warp.sync -1;")

    def load_matrices(self, at: Index, *, transposes: bool) -> Values:
        text = (
            f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposes}.shared.b16 "
            f"{registers(0, 4)}, [$4];"
        )
        return self.asm(text, 4, [self.index(at)])

    def mma(self, element: str, left: Values, right: Values, sums: Values) -> Values:
        groups = ", ".join(registers(*each) for each in ((0, 4), (4, 4), (8, 2), (10, 4)))
        return self.asm(f"mma.sync.aligned.{_MMA[element]} {groups};", 4, [*left, *right, *sums])


def registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${number}" for number in range(first, first + count)) + "}"


def element_bytes(of: Buffer | str) -> int:
    return int((of if isinstance(of, str) else of.element).lstrip("bfi")) // 8

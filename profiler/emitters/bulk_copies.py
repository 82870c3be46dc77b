"""Hopper's tensor memory accelerator (TMA): tensor maps, bulk copies, and their mbarriers.

IREE passes a kernel only pointers and 32-bit words, so each workgroup builds its tensor maps in
shared memory and publishes them in a scratch buffer.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..core.sizes import Size
from .builder import Index, variable
from .ptx import WORD, Ptx, element_bytes
from .vectors import Buffer

MAP_BYTES = 128
MBARRIER_BYTES = 8
ROW_ALIGNMENT = 16
"""A tensor's address and the length of its rows must be multiples of so many bytes."""


@dataclass(frozen=True)
class Mbarriers:
    """Each stage of a ring has a barrier. A use is an iteration of the pipeline, counted from 0."""

    code: Ptx
    start: Index
    stages: int

    def address(self, use: Index) -> str:
        stage = self.code.remainder(use, self.stages)
        return self.code.index(self.start + stage * MBARRIER_BYTES)

    def initialize(self, arrivals: int) -> None:
        for stage in range(self.stages):
            self.code.asm(
                f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", 0, [self.address(stage)]
            )

    def wait(self, use: Index) -> None:
        """Wait for this use's phase to end. A fresh barrier counts the odd phase as ended."""
        code = self.code
        parity = code.remainder(code.divide(use, self.stages), 2)
        code.asm(
            "{ .reg .pred done; $$Lwait${:uid}: "
            "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; "
            "@!done bra $$Lwait${:uid}; }",
            0,
            [self.address(use), code.index(parity)],
        )

    def expect(self, use: Index, byte_count: int) -> None:
        """Arrive, and keep the use open until copies have delivered so many bytes."""
        text = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {byte_count};"
        self.code.asm(text, 0, [self.address(use)])

    def arrive(self, use: Index, rank: Index | None = None) -> None:
        """Arrive in this workgroup, or in the one of the cluster that has this rank."""
        code, address = self.code, self.address(use)
        if rank is None:
            code.asm("mbarrier.arrive.shared::cta.b64 _, [$0];", 0, [address])
            return
        remote = code.asm("mapa.shared::cluster.u32 $0, $1, $2;", 1, [address, code.index(rank)])
        code.asm("mbarrier.arrive.shared::cluster.b64 _, [$0];", 0, remote)


@dataclass(frozen=True)
class TensorMap:
    """Describes a dense buffer of matrices, and the box of one matrix that a copy moves.

    In shared memory a box's rows are swizzled over their own length: 32, 64 or 128 bytes. Loads
    give zeros for what lies outside the matrix, and stores leave that out.
    """

    code: Ptx
    address: str
    """The map is published at this address in global memory."""
    buffer: Buffer
    shape: tuple[Size, Size, Size]
    """It counts the matrices, their rows, and their columns."""
    box: tuple[int, int]

    @property
    def box_bytes(self) -> int:
        return self.box[0] * self.box[1] * element_bytes(self.buffer)

    def publish(self, shared_map: Index) -> None:
        """One whole warp must run this, with `MAP_BYTES` of shared memory to write the map in."""
        code = self.code
        code.write(code.zeros(1, WORD), None, shared_map + 4 * code.lane, 1, WORD)
        code.warp_barrier()
        with code.first_lane():
            self._describe(code.index(shared_map))
        code.warp_barrier()
        code.asm(
            "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
            f" [$1], [$0], {MAP_BYTES};",
            0,
            [code.index(shared_map)],
            [self.address],
        )

    def _describe(self, shared_map: str) -> None:
        code, size = self.code, element_bytes(self.buffer)

        def replace(field: str, value: str, words: Sequence[str] = (), wide: str = "") -> None:
            bits = 64 if wide else 32
            text = f"tensormap.replace.tile.{field}.shared::cta.b1024.b{bits} [$0], {value};"
            code.asm(text, 0, [shared_map, *words], [wide] if wide else [])

        start = code.address(self.buffer, 0)
        # A tensor map drops an address's low bits, so an unaligned one must trap.
        low_bits = variable(code.value("low", f"arith.trunci {start} : i64 to i32"))
        with code.when(0, code.remainder(low_bits, ROW_ALIGNMENT)):
            code.asm("trap;")
        replace("global_address", "$1", wide=start)
        replace("rank", "2")
        # Types 0, 1 and 2 are u8, u16 and u32. Swizzles 1, 2 and 3 are 32, 64 and 128 bytes.
        replace("elemtype", str(size.bit_length() - 1))
        replace("swizzle_mode", str((self.box[1] * size // 16).bit_length() - 1))
        stride = code.constant("size", f"{size} : i64")
        for axis, (length, box) in enumerate(
            zip(self.shape[::-1], (*self.box[::-1], 1), strict=True)
        ):
            replace("global_dim", f"{axis}, $1", [code.index(length)])
            replace("box_dim", f"{axis}, {box}")
            replace("element_stride", f"{axis}, 1")
            if axis < 2:
                stride = code.value("stride", f"arith.muli {stride}, {code.widened(length)} : i64")
                replace("global_stride", f"{axis}, $1", wide=stride)

    def acquire(self) -> None:
        """Each thread that copies must run this, after a barrier with the warp that published."""
        text = f"fence.proxy.tensormap::generic.acquire.gpu [$0], {MAP_BYTES};"
        self.code.asm(text, 0, [], [self.address])

    def load(self, to: Index, corner: Sequence[Index], mbarrier: str, receivers: int = 1) -> None:
        """Start copying a box to the same place in each of the cluster's first workgroups."""
        text = (
            "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes{} "
            "[$0], [$5, {{$3, $2, $1}}], [$4]{};"
        )
        multicast = (".multicast::cluster", f", {2**receivers - 1}") if receivers > 1 else ("", "")
        words = [*map(self.code.index, (to, *corner)), mbarrier]
        self.code.asm(text.format(*multicast), 0, words, [self.address])

    def store(self, source: Index, corner: Sequence[Index]) -> None:
        """Start copying a box out, as a group of its own."""
        text = "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [$4, {$3, $2, $1}], [$0];"
        self.code.asm(text, 0, [*map(self.code.index, (source, *corner))], [self.address])
        self.code.asm("cp.async.bulk.commit_group;")

    def wait_until_read(self, stores_left: int) -> None:
        """Wait until all but this thread's latest stores are done with their shared memory."""
        self.code.asm(f"cp.async.bulk.wait_group.read {stores_left};")

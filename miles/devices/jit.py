"""Compiles a small float32 kernel for the processor at hand, and runs it on torch's threads.

A kernel is a Python function that writes one part of the work, as a Triton program does. LLVM comes in llvmlite's
wheel, so no compiler is needed. It maps vectors of any length onto the registers that the processor has.
"""

import contextlib
import ctypes
import functools
import inspect
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import binding, ir
from torch import Tensor

_FLOAT, _INT, _INT32, _POINTER = ir.FloatType(), ir.IntType(64), ir.IntType(32), ir.PointerType()
_FUSED = ("contract",)  # A product and a sum may become one instruction.
_ROUNDING = 1.5 * 2**23  # A float32 of this size has no fraction.
_LOG_2 = 355 / 512  # Its first bits, whose product with an exponent is exact.
# A tile of a product is so many rows by so many lanes. Its sums fill 12 of AVX2's 16 registers.
ROWS, LANES = 6, 16
LINE = 16  # Floats in a line of the processor's cache.

# From the OpenMP that torch has loaded. Threads of our own would compete with its idle ones, which spin.
_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_parallel.argtypes, _parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None


@dataclass(frozen=True)
class Int:
    """An integer that is known only when the kernel runs."""

    code: Any
    value: Any

    def __add__(self, other: "Int | int") -> "Int":
        return Int(self.code, self.code.add(self.value, _integer(other)))

    def __sub__(self, other: "Int | int") -> "Int":
        return Int(self.code, self.code.sub(self.value, _integer(other)))

    def __mul__(self, other: "Int | int") -> "Int":
        return Int(self.code, self.code.mul(self.value, _integer(other)))

    def __floordiv__(self, other: "Int | int") -> "Int":
        return Int(self.code, self.code.udiv(self.value, _integer(other)))

    def at_most(self, other: "Int | int") -> "Int":
        is_less = self.code.icmp_signed("<", self.value, _integer(other))
        return Int(self.code, self.code.select(is_less, self.value, _integer(other)))

    def as_address(self) -> "Floats":
        return Floats(self.code, self.code.inttoptr(self.value, _POINTER))


@dataclass(frozen=True)
class Vector:
    """Floats in registers. A number or a lone float on an operator's right is repeated."""

    code: Any
    value: Any

    def __add__(self, other: "Vector | float") -> "Vector":
        return Vector(self.code, self.code.fadd(self.value, self._alike(other), flags=_FUSED))

    def __sub__(self, other: "Vector | float") -> "Vector":
        return Vector(self.code, self.code.fsub(self.value, self._alike(other), flags=_FUSED))

    def __mul__(self, other: "Vector | float") -> "Vector":
        return Vector(self.code, self.code.fmul(self.value, self._alike(other), flags=_FUSED))

    def __truediv__(self, other: "Vector | float") -> "Vector":
        return Vector(self.code, self.code.fdiv(self.value, self._alike(other)))

    def sqrt(self) -> "Vector":
        return Vector(
            self.code, _call(self.code, f"llvm.sqrt.v{self.value.type.count}f32", self.value.type, self.value)
        )

    def if_less(self, bound: "Vector | float", then: "Vector | float", otherwise: "Vector | float") -> "Vector":
        is_less = self.code.fcmp_ordered("<", self.value, self._alike(bound))
        return Vector(self.code, self.code.select(is_less, self._alike(then), self._alike(otherwise)))

    def sum(self) -> "Vector":
        """The order is settled when a kernel is compiled, so its bits never vary."""
        name, start = f"llvm.vector.reduce.fadd.v{self.value.type.count}f32", _FLOAT(-0.0)
        total = _call(self.code, name, _FLOAT, start, self.value, fastmath=("reassoc",))
        return Vector(self.code, self.code.bitcast(total, ir.VectorType(_FLOAT, 1)))

    def exp(self) -> "Vector":
        """Of numbers up to 88. It is 2**n * exp(rest), and 0 where products of it would be subnormal, which is slow."""
        code, integers = self.code, ir.VectorType(_INT32, self.value.type.count)
        shifted = self * (1 / math.log(2)) + (_ROUNDING + 127)  # Its low bits are the exponent field of 2**n.
        n = shifted - (_ROUNDING + 127)
        rest = self - n * _LOG_2 - n * (math.log(2) - _LOG_2)
        series = rest * (1 / math.factorial(7)) + 1 / math.factorial(6)
        for power in reversed(range(6)):
            series = series * rest + 1 / math.factorial(power)
        bits = code.shl(code.bitcast(shifted.value, integers), integers([23] * integers.count))
        return self.if_less(-60, 0, series * Vector(code, code.bitcast(bits, self.value.type)))

    def _alike(self, other: "Vector | float") -> Any:
        lanes = self.value.type.count
        if not isinstance(other, Vector):
            return self.value.type([other] * lanes)
        if other.value.type.count == lanes:
            return other.value
        return self.code.shuffle_vector(other.value, other.value, ir.VectorType(_INT32, lanes)(None))


@dataclass(frozen=True)
class Floats:
    """A place in a contiguous float32 tensor. Nothing checks its bounds."""

    code: Any
    value: Any

    def __add__(self, offset: Int | int) -> "Floats":
        return Floats(self.code, self.code.gep(self.value, [_integer(offset)], source_etype=_FLOAT))

    def load(self, lanes: int = 1) -> Vector:
        return Vector(self.code, self.code.load(self.value, typ=ir.VectorType(_FLOAT, lanes), align=4))

    def store(self, vector: Vector) -> None:
        self.code.store(vector.value, self.value, align=4)

    def store_past_cache(self, line: Vector) -> None:
        """At the start of a line. Others see it once this thread asks for its next part, with a locked instruction."""
        store = self.code.store(line.value, self.value, align=4 * LINE)
        store.set_metadata("nontemporal", self.code.module.add_metadata([_INT32(1)]))

    def prefetch(self) -> None:
        """Starts to bring it into the second-level cache. It may lie outside the tensor."""
        _call(self.code, "llvm.prefetch.p0", ir.VoidType(), self.value, _INT32(0), _INT32(2), _INT32(1))


@dataclass(frozen=True)
class Ints:
    """A contiguous int64 tensor."""

    code: Any
    value: Any

    def __getitem__(self, index: Int | int) -> Int:
        return Int(self.code, self.code.load(self.code.gep(self.value, [_integer(index)], source_etype=_INT), typ=_INT))


@dataclass(frozen=True)
class Program:
    """What a kernel is written with. `part` says which of a launch's parts it is to do."""

    code: Any
    part: Int

    def constant(self, number: float, lanes: int = 1) -> Vector:
        return Vector(self.code, ir.VectorType(_FLOAT, lanes)([number] * lanes))

    def local(self, size: int) -> Floats:
        """Floats of the thread's own. They stay in registers if they are never read at a varying offset."""
        with self.code.goto_entry_block():
            place = self.code.alloca(ir.ArrayType(_FLOAT, size))
        place.align = 4 * LINE
        place.type = _POINTER  # llvmlite 0.47 still types it, and would refuse to store a vector there.
        return Floats(self.code, place)

    @contextlib.contextmanager
    def loop(self, start: Int | int, stop: Int | int, step: int = 1) -> Iterator[Int]:
        """What is written inside runs for each number of the range."""
        code, before = self.code, self.code.block
        test, body, after = (code.append_basic_block() for _ in range(3))
        code.branch(test)
        code.position_at_end(test)
        index = code.phi(_INT)
        index.add_incoming(_integer(start), before)
        code.cbranch(code.icmp_signed("<", index, _integer(stop)), body, after)
        code.position_at_end(body)
        yield Int(code, index)
        index.add_incoming(code.add(index, _INT(step)), code.block)
        code.branch(test)
        code.position_at_end(after)

    def transpose(self, rows: Floats, stride: Int | int, count: Int, depth: Int | int, panel: Floats) -> None:
        """Writes `count` rows as a panel, which is [depth, LANES]. The last is repeated to fill it."""
        with self.loop(0, LANES, 8) as first:
            own = [rows + (first + lane).at_most(count - 1) * stride for lane in range(8)]
            with self.loop(0, depth) as k:
                for lane, row in enumerate(own):
                    (panel + k * LANES + first + lane).store((row + k).load())

    def tile(
        self, left: Sequence[Floats], step: int, right: Callable[[Int], Vector], depth: Int | int, lanes: int
    ) -> Floats:
        """[rows, lanes]. For each of the rows in `left`, the sum of `right(k) * row[k * step]`, in the order of k."""
        sums, result = [self.local(lanes) for _ in left], self.local(len(left) * lanes)
        for total in sums:
            total.store(self.constant(0, lanes))
        with self.loop(0, depth) as k:
            factors = right(k)
            for total, row in zip(sums, left, strict=True):
                total.store(total.load(lanes) + factors * (row + k * step).load())
        for number, total in enumerate(sums):
            (result + number * lanes).store(total.load(lanes))
        return result


class Kernel:
    """A function of a `Program` and then of `Floats`, `Ints` and `Int`s. Its keyword-only arguments are constants."""

    def __init__(self, write: Callable[..., None]) -> None:
        self._write, parameters = write, list(inspect.signature(write).parameters.values())[1:]
        self._kinds = [each.annotation for each in parameters if each.kind != each.KEYWORD_ONLY]
        self._dtypes = [{Floats: torch.float32, Ints: torch.int64, Int: None}[kind] for kind in self._kinds]
        self.compiled = functools.cache(self._compile)

    def __call__(self, parts: int, *arguments: Tensor | int, **constants: float) -> None:
        """Threads take the parts one by one, so one that is late or shares its core does fewer."""
        numbers = [0, parts]
        for each, dtype in zip(arguments, self._dtypes, strict=True):
            if isinstance(each, int):
                numbers.append(each)
            else:
                assert each.dtype == dtype and each.is_contiguous(), "a kernel would read other memory"
                numbers.append(each.data_ptr())
        block = (ctypes.c_int64 * len(numbers))()
        struct.pack_into(f"{len(numbers)}q", block, 0, *numbers)
        address, _owner = self.compiled(**constants)
        _parallel(address, block, 1 if parts == 1 else torch.get_num_threads(), 0)

    def _compile(self, **constants: float) -> tuple[int, Any]:
        """Its address, and the owner of its memory. It takes a block: the next part, their number, the arguments."""
        module = ir.Module()
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_POINTER]), "kernel")
        entry, take, work, done = (function.append_basic_block() for _ in range(4))
        code = ir.IRBuilder(entry)
        block = Ints(code, function.args[0])
        parts, *numbers = (block[1 + index].value for index in range(1 + len(self._kinds)))
        pairs = zip(self._kinds, numbers, strict=True)
        arguments = [kind(code, each if kind is Int else code.inttoptr(each, _POINTER)) for kind, each in pairs]
        code.branch(take)
        code.position_at_end(take)
        part = code.atomic_rmw("add", block.value, _INT(1), "monotonic")
        code.cbranch(code.icmp_signed("<", part, parts), work, done)
        code.position_at_end(work)
        self._write(Program(code, Int(code, part)), *arguments, **constants)
        code.branch(take)
        code.position_at_end(done)
        code.ret_void()
        engine = _machine_code(module)
        return engine.get_function_address("kernel"), engine


def _machine_code(module: Any) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    host = {"cpu": binding.get_host_cpu_name(), "features": binding.get_host_cpu_features().flatten()}
    machine = binding.Target.from_default_triple().create_target_machine(**host, jit=True)
    parsed = binding.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.loop_unrolling = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    engine = binding.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    return engine


def _integer(number: Int | int) -> Any:
    return _INT(number) if isinstance(number, int) else number.value


def _call(code: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [each.type for each in arguments])
    return code.call(code.module.globals.get(name) or ir.Function(code.module, signature, name), arguments, **options)

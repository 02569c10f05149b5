"""Megatron's and SGLang's flags, from the config classes of the installed versions.

Their sources are parsed and not imported, which would take many seconds and, for some modules, a GPU.
"""

import ast
import functools
import importlib.metadata
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from slime_bridge.flags.flag import Flag, Verdict, hint, needless, number
from slime_bridge.flags.table import FLAGS

_MEGATRON_FILES = [
    "model_parallel_config.py",
    "transformer/transformer_config.py",
    "optimizer/optimizer_config.py",
    "distributed/distributed_data_parallel_config.py",
]
# Megatron's options that change only speed or memory. Any other one changes what is learned, unless at its default.
_ONLY_SPEED = re.compile(
    "overlap|fusion|fused|cuda_graph|recompute|offload|tp_comm|p2p|_comm_|bucket|nccl|fsdp|sharding|wgrad_(compute|def)"
    "|deepep|hybridep|dispatcher|grouped_gemm|pipeline|(^|_)vp_|context_parallel|pin_cpu|log_|logging|initialization"
    "|transformer_impl|layer_norm$|distribute|align_param|allreduce|check_for|te_rng|barrier|symmetric"
    "|^exp_avg|^main_|reduce_.*fp32|extended_tp|communication|variable_seq|max_seqlen|checkpoints|transpose_cache"
    "|clone_scatter|average_in|meta_device|batch_invariant|remainders|te_activation"
)
_RENAMED = {"cuda-graph-bs": "cuda-graph-bs-decode", "cuda-graph-max-bs": "cuda-graph-max-bs-decode"}
_ONE_ENGINE = "an engine is split by `--rollout-num-gpus-per-engine` alone"
_SET_BY_MILES = "miles sets it for each engine"
_OWN_ADAPTERS = "miles gives the engines the adapter in a way of its own"
_NOT_PASSED = {
    **dict.fromkeys(["dp_size", "pp_size", "attn_dp_size", "enable_dp_attention", "enable_dp_lm_head"], _ONE_ENGINE),
    **dict.fromkeys(["tp_size", "moe_dense_tp_size"], _ONE_ENGINE),
    **dict.fromkeys(["model_path", "dtype", "device", "host", "port", "api_key", "admin_api_key"], _SET_BY_MILES),
    **dict.fromkeys(["nnodes", "node_rank", "dist_init_addr", "weight_version", "enable_memory_saver"], _SET_BY_MILES),
    "enable_return_routed_experts": "`--use-rollout-routing-replay` sets it",
    "ssl_keyfile_password": "engines are reached without TLS",
}


@functools.cache
def all_flags() -> dict[str, Flag]:
    return {flag.name: flag for flag in (*megatron_flags(), *sglang_flags())} | FLAGS


def megatron_flags() -> Iterator[Flag]:
    folder = _installed("megatron-core", "megatron/core")
    for field, kind, value in (found for name in _MEGATRON_FILES for found in _fields(folder / name)):
        is_declared = isinstance(value, ast.Call)  # field(default=..., metadata=...)
        default = _literal(_keywords(value).get("default") if is_declared else value)
        declared = (_literal(_keywords(value).get("metadata")) or {}).get("argparse_meta", {}).get("arg_names")
        prefixes = ["--no-", "--disable-"] if default is True else ["--"]
        if isinstance(default, bool) and _ONLY_SPEED.search(field):  # The command line's default may be the other.
            prefixes = ["--", "--no-", "--disable-"]
        for name in declared or [prefix + field.replace("_", "-") for prefix in prefixes]:
            reads, many = _reader(kind)
            if _ONLY_SPEED.search(field):
                yield hint(name, reads, many=many)
            elif reads is bool or default is None:
                yield Flag(name, reads, Verdict.UNSUPPORTED, "this option of Megatron's is not implemented", many=many)
            else:
                yield needless(name, reads, "it restates Megatron's default", default, only=[default], many=many)


def sglang_flags() -> Iterator[Flag]:
    flags = {}
    for field, names, reads, many, default in _sglang_options():
        for name in names:
            key = f"engine.args.{field}"
            flag = Flag(f"--sglang-{name[2:]}", reads, Verdict.MAPPED, f"`{key}`", default, key, many=many)
            if why := _NOT_PASSED.get(field, _OWN_ADAPTERS if "lora" in field else ""):
                flag = replace(flag, verdict=Verdict.HINT, note=why, key=None)
            flags[name[2:]] = replace(flag, secret=field.endswith(("api_key", "password")))
    yield from flags.values()
    yield from (replace(flags[new], name=f"--sglang-{old}") for old, new in _RENAMED.items())


def _sglang_options() -> Iterator[tuple[str, list[str], Any, bool, Any]]:
    folder = _installed("sglang", "sglang/srt")
    for field, kind, value in (
        each for path in sorted(folder.glob("arg_groups/fields/*.py")) for each in _fields(path)
    ):
        if not (isinstance(kind, ast.Subscript) and isinstance(kind.slice, ast.Tuple)):  # A[type, help or Arg(...)]
            continue
        inner, settings = kind.slice.elts[0], _keywords(kind.slice.elts[1])
        if not _literal(settings.get("no_cli")):
            name = _literal(settings.get("cli_name")) or f"--{field.replace('_', '-')}"
            reads, many = (str, False) if "type_parser" in settings else _reader(inner)
            names = [name, *(_literal(settings.get("aliases")) or [])]
            yield name[2:].replace("-", "_"), names, reads, many or "nargs" in settings, _literal(value)
            if "action" in settings and ast.unparse(settings["action"]).endswith("BooleanOptionalAction"):
                yield f"no_{field}", [f"--no-{each[2:]}" for each in names], bool, False, None
    for call in ast.walk(ast.parse((folder / "server_args.py").read_bytes())):
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "parser.add_argument":
            name, action = _literal(call.args[0]), _keywords(call).get("action")
            is_switch = action is not None and "true" in ast.unparse(action).lower()
            yield name[2:].replace("-", "_"), [name], bool if is_switch else str, False, None


def _installed(distribution: str, folder: str) -> Path:
    return Path(str(importlib.metadata.distribution(distribution).locate_file(folder)))


def _fields(path: Path) -> Iterator[tuple[str, ast.expr, ast.expr | None]]:
    """Of the classes in a file, less Megatron's helpers that choose parameters."""
    for node in ast.parse(path.read_bytes()).body:
        for field in node.body if isinstance(node, ast.ClassDef) and not node.name.startswith("Param") else []:
            if isinstance(field, ast.AnnAssign) and not (name := ast.unparse(field.target)).startswith("_"):
                yield name, field.annotation, field.value


def _keywords(node: ast.expr | None) -> dict[str | None, ast.expr]:
    return {keyword.arg: keyword.value for keyword in node.keywords} if isinstance(node, ast.Call) else {}


def _literal(node: ast.expr | None) -> Any:
    try:
        return ast.literal_eval(node) if node else None
    except ValueError:
        return None


def _reader(annotation: ast.expr) -> tuple[Any, bool]:
    """What reads a value of this type, and whether there may be several."""
    words = {word.lower() for word in re.findall(r"\w+", ast.unparse(annotation))} - {"optional", "none", "union"}
    many, words = bool(words & {"list", "tuple"}), words - {"list", "tuple"}
    return {"bool": bool, "int": int, "float": number}.get(words.pop() if len(words) == 1 else "", str), many

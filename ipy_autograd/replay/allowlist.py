"""What a replay may call unasked. The lists say what is safe and why; all else is unknown."""

from __future__ import annotations

import enum
import functools
import gc
import importlib.machinery
import itertools
import re
import sys
import types
from collections.abc import Iterable
from typing import NamedTuple

from ..objects import attributes
from ..patches import package_of


class Trust(enum.IntEnum):
    """How much is known about some code. A trial goes past the failure only up to `CORE`."""

    OURS = 0
    USER = 1
    PURE = 2
    CORE = 3
    LISTED = 4
    PYTHON = 5
    """A package without native code: it can act only through calls that are judged in turn."""
    UNKNOWN = 6


class Callee(NamedTuple):
    """A function or a class, by its module and its name in there."""

    module: str
    name: str

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def __str__(self) -> str:
        if self.name == "_modified_open":  # IPython's
            return "open"
        package = {"posix": "os", "nt": "os", "builtins": ""}.get(self.package, self.package)
        public = itertools.takewhile(lambda part: part[:1] != "_", self.module.split(".")[1:])
        return ".".join(filter(None, (package.lstrip("_"), *public, self.name)))


class Entry(NamedTuple):
    """Modules, with their submodules, that may run. `only` is a pattern for the names that may."""

    trust: Trust
    reason: str
    modules: str
    only: str = ".*"


_PURE, _CORE, _LISTED = Trust.PURE, Trust.CORE, Trust.LISTED
ENTRIES = (
    Entry(
        _PURE,
        "they compute on their arguments; prints and warnings are muted, and `random` is put back",
        """abc array ast base64 binascii bisect builtins calendar cmath codecs collections
        _collections_abc colorsys contextlib contextvars copy copyreg csv dataclasses datetime
        decimal difflib dis encodings enum errno fnmatch fractions functools genericpath hashlib
        _blake2 _md5 _sha1 _sha2 _sha256 _sha3 _sha512 heapq inspect itertools json keyword marshal
        math ntpath numbers opcode operator pickle posixpath pprint random re reprlib sre_compile
        sre_parse _sre stat statistics string _strptime struct textwrap traceback types typing
        unicodedata warnings _py_warnings weakref _weakrefset zlib _sitebuiltins annotationlib
        _frozen_importlib _frozen_importlib_external""",
    ),
    Entry(_PURE, "they read a clock, or wait", "time", r"(?!clock_settime|tzset).*"),
    Entry(
        _PURE,
        "they look at the interpreter, or change a setting that is put back",
        "sys gc",
        r"_?get\w+|_?is\w+|exc\w+|exit|intern|audit|collect|enable|disable|setrecursionlimit"
        r"|flags|\w+_info",
    ),
    Entry(
        _CORE,
        "tensors, arrays and settings are put back, and files are diverted",
        "torch torchgen functorch numpy",
    ),
    Entry(_CORE, "what a kernel is given is saved before its launch", "triton"),
    Entry(
        Trust.UNKNOWN, "they launch a compiled kernel by another way", "triton.compiler triton._C"
    ),
    Entry(_CORE, "torch computes with them", "typing_extensions sympy mpmath optree opt_einsum"),
    Entry(
        _LISTED,
        "they reach the disk only through `open` and `os`, which are diverted",
        """argparse bz2 _compression compression configparser email fileinput gettext glob gzip hmac
        html importlib _imp io ipaddress linecache locale lzma mimetypes os pathlib pkgutil platform
        pyexpat _elementtree secrets shlex shutil sysconfig tarfile tempfile timeit tokenize tomllib
        unittest.mock urllib.parse uuid xml zipfile zipimport zoneinfo mmap""",
    ),
    Entry(
        _LISTED,
        "they only read, or change the environment, which is put back",
        "posix nt resource pwd fcntl _signal signal _socket socket",
        r"get(?!addrinfo|hostby|nameinfo)\w+|\w*stat\w*|fspath|_path_\w+|access|readlink|isatty"
        r"|cpu_count|sched_getaffinity|sysconf|times\w*|uname\w*|urandom|strerror|putenv|unsetenv"
        r"|_get(full|final|volume)pathname|_getdiskusage|_isdir|_findfirstfile"
        r"|listdir|scandir|terminal_size|ioctl|listxattr|valid_signals|(DirEntry|ScandirIterator).*|_int_to_enum|_enum_to_int",
    ),
    Entry(_LISTED, "they spell paths on Windows", "_winapi", r"LCMapStringEx|Get\w+PathName"),
    Entry(_LISTED, "its output is muted, and its configuration is put back", "logging"),
    Entry(
        _LISTED,
        "a pool of threads does its work at once, in the calling thread",
        "concurrent.futures._base concurrent.futures.thread",
    ),
    Entry(
        _LISTED,
        "they make a queue or a pointer",
        "_queue ctypes",
        r"SimpleQueue|POINTER|cast|c_\w+",
    ),
    Entry(_LISTED, "it runs on an event loop of the replay's own", "asyncio"),
    Entry(
        _LISTED,
        "they name the running thread or process, or take a lock; the user's locks are replaced",
        "threading _thread multiprocessing _multiprocessing",
        r"current_\w+|main_thread|parent_process|get_ident|get_native_id|name|ident|daemon|is_alive"
        r"|cpu_count|get_start_method|is_set|__init__|_newname|_make_invoke_excepthook"
        r"|__enter__|__exit__|notify\w*|_is_owned|Event\.(set|clear|wait)|daemon_threads_allowed|_?ThreadHandle|allocate_lock|_local|(lock|R?Lock|SemLock)(\..*)?",
    ),
    Entry(
        _LISTED,
        "they display things, and the kernel's channels are muted",
        """IPython.display IPython.core.display IPython.core.display_functions IPython.utils
        IPython.core.formatters IPython.core.getipython IPython.core.pylabtools IPython.lib.pretty
        IPython.lib.display ipykernel.iostream ipykernel.comm ipykernel.jsonutil
        jupyter_client.jsonutil comm traitlets decorator""",
    ),
    Entry(
        _LISTED,
        "they look at the kernel",
        "IPython.core.interactiveshell ipykernel.kernelbase ipykernel.zmqshell ipykernel.ipkernel",
        r"_create_comm|get_\w+|_get_\w+|_modified_open|user_\w+|parent_header",
    ),
    Entry(
        _LISTED,
        "Colab's IPython puts it in the place of `linecache.checkcache`",
        "IPython.core.compilerop",
        "check_linecache_ipython",
    ),
    Entry(
        _LISTED,
        "their native code computes on arrays, and they save through Python's files",
        """pandas sklearn numexpr bottleneck ml_dtypes scipy._lib scipy._cyutility scipy.cluster
        scipy.constants scipy.differentiate scipy.fft scipy.fftpack scipy.integrate scipy.interpolate
        scipy.io.matlab scipy.io.wavfile scipy.linalg scipy.ndimage scipy.optimize scipy.signal
        scipy.sparse scipy.spatial scipy.special scipy.stats""",
    ),
    Entry(_LISTED, "it loads its subpackages", "scipy", "__getattr__"),
    Entry(
        _LISTED,
        "they draw in memory, and save through Python's files; an older image is copied first",
        "matplotlib mpl_toolkits kiwisolver contourpy fontTools PIL",
    ),
    Entry(_LISTED, "its native code is torch operators, which are judged singly", "torchvision"),
    Entry(
        _LISTED,
        "they parse, hash, check or encode values",
        """regex yaml markupsafe xxhash google.protobuf google._upb pydantic_core rpds orjson
        tiktoken tokenizers.implementations pyarrow.compute pyarrow._compute pyarrow.types
        pyarrow.util pyarrow.pandas_compat pyarrow.vendored""",
    ),
    Entry(
        _LISTED,
        "Arrow's arrays and tables cannot be changed",
        "pyarrow.lib",
        r"\w*(Array|Scalar|Type|Table|Tabular|Schema|Field|Buffer|Convertible|Weakrefable)(\..*)?"
        r"|RecordBatch(\..*)?|[a-z_]*(array|scalar|table)s?",
    ),
    Entry(
        _LISTED,
        "they encode, decode or load; a tokenizer's padding and truncation are put back",
        "tokenizers sentencepiece",
        r"[A-Z]\w*|(\w+\.)?(_*(encode|decode|get|is|from|__|num_|to_str|token|id|word|char|piece)\w*"
        r"|(enable|no)_(padding|truncation)|_resolve\w+)",
    ),
    Entry(
        _LISTED, "Transformers looks its layers up in it", "kernels.layer kernels._internals.layer"
    ),
    Entry(_LISTED, "it fills that table of layers", "kernels", r"register_kernel_mapping"),
    Entry(_LISTED, "it loads, and the one function that saves is diverted", "safetensors"),
    Entry(
        _LISTED,
        "they read the state of the machine",
        "psutil",
        r"(?!(send_signal|kill|terminate|suspend|resume|\w*_?set\w*)$).*",
    ),
    Entry(
        _LISTED,
        "their threads only redraw or write out what the muted calls would have given them",
        "tqdm tensorboard tensorboardX",
    ),
)
_BY_MODULE = {module: entry for entry in ENTRIES for module in entry.modules.split()}
_TORCH_TAKES_TEXT = re.compile(
    r"(_dispatch_|_log_api|_jit_(get|script|is)|_get_|_set_|_is_|_parse_|_saved_tensors|_stash|_remove"
    r"|set_vital|_check_|_has_|_prepare_profiler|_ExperimentalConfig|_dynamo|_record_|_Record|PyTorchFile|Concrete|Source|ErrorReport|CallStack"
    r"|(Script(Module|Object)|\w+Dict)\.((get|set|has)attr|contains|_\w+_method)|\w*(autocast|Type|Guard)).*"
)
"""Native code can write a file only if it is told a name. These are told other things."""


def trust_in(callee: Callee) -> Trust:
    """By the lists alone: `UNKNOWN` for all that they do not cover."""
    module, entry = callee.module, None
    while module and not (entry := _BY_MODULE.get(module) or _BY_MODULE.get(module.lstrip("_"))):
        module = module.rpartition(".")[0]
    names = callee.name, callee.name.rpartition(".")[2]
    only = entry and f"{entry.only}|<\\w+>"  # a comprehension belongs to the function around it
    if module and entry and only and any(re.fullmatch(only, name) for name in names):
        return entry.trust
    return Trust.UNKNOWN


def trust_in_native(function: object) -> Trust:
    callee = native_callee(function)
    if callee.package == "torch" and (signature := _pybind_signature(function)):
        parameters = signature.partition(") ->")[0]
        takes_text = re.search(r"\b(str|PathLike)\b", parameters)
        is_jit_syntax = callee.module.endswith(("_tree_views", "_functorch"))
        if takes_text and not is_jit_syntax and not _TORCH_TAKES_TEXT.fullmatch(callee.name):
            return Trust.UNKNOWN
    return trust_in(callee)


@functools.cache
def unknown_methods(module: types.ModuleType) -> list[tuple[type, str]]:
    """The unlisted methods of pybind11 classes. Python does not show a call of one that has `**`."""
    return [
        (kind, name)
        for kind in vars(module).values()
        if type(kind).__name__ == "pybind11_type"
        for name, member in vars(kind).items()
        if type(member).__name__ == "instancemethod"
        and "str" in (member.__doc__ or "")
        and trust_in_native(member.__func__) is Trust.UNKNOWN
    ]


def native_callee(function: object) -> Callee:
    """A method belongs to the class that defines it, not to the subclass that it was called on."""
    name = getattr(function, "__name__", type(function).__name__)
    module = getattr(function, "__module__", None)
    if signature := _pybind_signature(function):
        owner = re.search(r"\(self: [\w.]*?(\w+)[,)]", signature)
        return Callee(module or "", f"{owner[1]}.{name}" if owner else name)
    if isinstance(function, types.BuiltinFunctionType) and not module:
        bound = function.__self__
        bound = next(iter(gc.get_referents(function)), None) if bound is None else bound  # static
        if isinstance(bound, types.ModuleType):
            return Callee(bound.__name__, name)
        classes = (*(bound.__mro__ if issubclass(type(bound), type) else ()), *type(bound).__mro__)  # type: ignore[union-attr]
        defining = next((c for c in classes if _defines_natively(c, name)), type(bound))
        return Callee(defining.__module__, f"{defining.__name__}.{name}")
    if defining := getattr(function, "__objclass__", None):
        return Callee(defining.__module__, f"{defining.__name__}.{name}")
    if isinstance(function, types.BuiltinFunctionType):
        return Callee(module or "", name)
    return Callee(module or type(function).__module__, getattr(function, "__qualname__", name))


def _defines_natively(kind: type, name: str) -> bool:
    member = vars(kind).get(name)
    return member is not None and not isinstance(
        getattr(member, "__func__", member), types.FunctionType
    )


def _pybind_signature(function: object) -> str:
    if not isinstance(function, types.BuiltinFunctionType):
        return ""
    record = type(function.__self__).__name__
    return (function.__doc__ or "") if record.startswith(("PyCapsule", "pybind11_detail")) else ""


def is_native(kind: type) -> bool:
    native = (types.WrapperDescriptorType, types.MethodDescriptorType)
    return not kind.__flags__ & (1 << 9) or any(  # not a heap type, or one with C methods
        (isinstance(member, native) and member.__objclass__ is kind)
        or (name == "__new__" and getattr(member, "__self__", None) is kind)
        for name, member in vars(kind).items()
    )


def native_base(kind: type) -> type | None:
    """The class nearest to `kind`, itself included, that is written in native code."""
    bases = kind.__mro__[:-1]
    index = next((i for i, base in enumerate(bases) if is_native(base)), None)
    if index is not None and bases[index].__module__ == "pybind11_builtins":
        index = max(index - 1, 0)
    return None if index is None else bases[index]


def unknown_callable(value: object) -> Callee | None:
    """The callable's name, if it is a native function or class that no list covers."""
    kind = type(value)
    if kind is types.BuiltinFunctionType or kind.__module__.startswith("_cython"):
        return native_callee(value) if trust_in_native(value) is Trust.UNKNOWN else None
    return _unknown_class(value) if issubclass(kind, type) else None


@functools.lru_cache(1024)
def _unknown_class(kind: type) -> Callee | None:
    native = None if issubclass(kind, BaseException) else native_base(kind)
    callee = native and Callee(str(native.__module__), native.__name__)
    return callee if callee and trust_in(callee) is Trust.UNKNOWN else None


def packages_with_native_code() -> set[str]:
    suffixes = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    return {
        name.partition(".")[0]
        for name, module in list(sys.modules.items())
        if isinstance(module, types.ModuleType)
        and str(object.__getattribute__(module, "__dict__").get("__file__")).endswith(suffixes)
    }


def uses_foreign_functions(values: Iterable[object]) -> bool:
    """Whether some globals lead to a library that `ctypes` or `cffi` loaded. Python shows no event
    for a call into one."""
    foreign = ("ctypes", "_ctypes", "cffi", "_cffi_backend")
    for value in values:
        if issubclass(type(value), types.ModuleType):
            if object.__getattribute__(value, "__dict__").get("__name__") in foreign:
                return True
        elif not issubclass(type(value), type):
            for part in (value, *attributes(value).values()):
                if package_of(type(part)) in foreign:
                    return True
    return False

"""The part of Cython's pure Python mode that kmq uses, typed fully enough for mypy --strict."""

import builtins
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar, overload

_T = TypeVar("_T")

class _Pointer(Generic[_T]):
    def __getitem__(self, index: builtins.int, /) -> _T: ...
    def __setitem__(self, index: builtins.int, value: _T, /) -> None: ...

class _NoGil:
    def __call__(self, function: _T) -> _T: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exc_info: object) -> None: ...

void: TypeAlias = None
bint: TypeAlias = builtins.int
int: TypeAlias = builtins.int
uchar: TypeAlias = builtins.int
short: TypeAlias = builtins.int
uint: TypeAlias = builtins.int
longlong: TypeAlias = builtins.int
ulonglong: TypeAlias = builtins.int
Py_ssize_t: TypeAlias = builtins.int
float: TypeAlias = builtins.float
double: TypeAlias = builtins.float
const_int: TypeAlias = builtins.int
const_double: TypeAlias = builtins.float

p_uchar: TypeAlias = _Pointer[builtins.int]
p_const_uchar: TypeAlias = _Pointer[builtins.int]
p_int: TypeAlias = _Pointer[builtins.int]
p_uint: TypeAlias = _Pointer[builtins.int]
p_const_uint: TypeAlias = _Pointer[builtins.int]
pp_const_uint: TypeAlias = _Pointer[_Pointer[builtins.int]]
p_longlong: TypeAlias = _Pointer[builtins.int]
p_ulonglong: TypeAlias = _Pointer[builtins.int]
p_Py_ssize_t: TypeAlias = _Pointer[builtins.int]
p_const_schar: TypeAlias = _Pointer[builtins.int]
p_const_short: TypeAlias = _Pointer[builtins.int]
p_ushort: TypeAlias = _Pointer[builtins.int]
p_const_int: TypeAlias = _Pointer[builtins.int]
p_const_float: TypeAlias = _Pointer[builtins.float]
p_float: TypeAlias = _Pointer[builtins.float]
p_double: TypeAlias = _Pointer[builtins.float]

NULL: Any
compiled: bool
nogil: _NoGil

def cclass(cls: _T) -> _T: ...
def cfunc(function: _T) -> _T: ...
def final(cls: _T) -> _T: ...
def inline(function: _T) -> _T: ...
def exceptval(*, check: bool) -> Callable[[_T], _T]: ...
def locals(**types: object) -> Callable[[_T], _T]: ...
def sizeof(value: object) -> builtins.int: ...
def address(value: object) -> Any: ...
def cast(target_type: type[_T], value: object) -> _T: ...
@overload
def declare(c_type: str, value: object = ...) -> Any: ...
@overload
def declare(c_type: type[_T], value: _T) -> _T: ...

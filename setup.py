"""Compiles the kernels: the modules that import cython. Other settings are in pyproject.toml."""

import os
import shutil
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Holds Cython's code for memoryviews, which each kernel would otherwise compile for itself.
SHARED_RUNTIME_MODULE = "kmq._cython"

# One build serves Python 3.11 and every later version, except free-threaded ones.
USE_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

# These are also built for AVX2. kmq/parallel.py selects the build at run time.
AVX2_KERNELS = (
    "kmq.kmeans.lloyd_kernels",
    "kmq.kmeans.splitting",
    "kmq.metrics.blocks",
    "kmq.metrics.local_error",
    "kmq.metrics.psnr",
    "kmq.metrics.source_analysis",
    "kmq.metrics.ssimulacra2_kernels",
    "kmq.palette.pixel_statistics",
    "kmq.palette.required_colors",
    "kmq.remap.nearest",
    "kmq.remap.deflate",
    "kmq.remap.context",
    "kmq.remap.texture",
    "kmq.remap.refine",
    "kmq.remap.error_model",
)

DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "cpow": True,
    "auto_pickle": False,
}


def get_compiler_flags(compiler: str, kernel: str) -> list[str]:
    """Return the flags for `kernel`. `compiler` is a setuptools type; all but MSVC take GCC's."""
    is_avx2 = ".avx2." in kernel
    if compiler == "msvc":
        return ["/O2", "/fp:precise"] + ["/arch:AVX2"] * is_avx2
    flags = [
        "-O3",  # vectorizes loops, where some Pythons would build with -O2
        "-g0",  # shortens the build
        "-fwrapv",  # lets hashes overflow
        "-ffp-contract=off",  # rounds identically on processors with and without fused multiply-add
        "-fno-trapping-math",
    ]
    if kernel.startswith(("kmq.metrics.", "kmq.remap.")):
        # These use no infinity or NaN, so their float comparisons may be vectorized.
        flags += ["-ffinite-math-only", "-fno-signed-zeros", "-fno-math-errno"]
    return flags + ["-mavx2"] * is_avx2


def make_extension(name: str, *sources: str) -> Extension:
    macros = [("Py_LIMITED_API", "0x030B0000")] if USE_STABLE_ABI else []
    return Extension(name, [*sources], define_macros=macros, py_limited_api=USE_STABLE_ABI)


def find_kernels() -> list[Extension]:
    return [
        make_extension(".".join(path.with_suffix("").parts), path.as_posix())
        for path in sorted(Path("kmq").rglob("*.py"))
        if "import cython" in path.read_text("utf-8").splitlines()
    ]


def list_avx2_kernels() -> list[Extension]:
    if not sysconfig.get_platform().endswith(("x86_64", "amd64")):
        return []
    return [make_extension(".avx2.".join(name.rsplit(".", 1))) for name in AVX2_KERNELS]


class BuildKernels(build_ext):
    """Cythonizes and compiles outdated kernels in parallel."""

    def run(self) -> None:
        self.parallel = self.parallel or min(os.cpu_count() or 1, 16)
        if self.editable_mode:  # pip would build in a temporary directory, and so from scratch
            self.build_lib = "build/kernels"
        translated = cythonize(
            [extension for extension in self.extensions if ".avx2." not in extension.name],
            nthreads=self.parallel,
            build_dir="build/c",
            compiler_directives=DIRECTIVES,
            shared_utility_qualified_name=SHARED_RUNTIME_MODULE,
        )
        sources = {extension.name: extension.sources[0] for extension in translated}
        for extension in self.extensions:
            source = sources[extension.name.replace(".avx2.", ".")]
            if ".avx2." in extension.name:  # copied, or both builds would share one object file
                source = shutil.copy2(source, source.removesuffix(".c") + "_avx2.c")
                output_directory = Path(self.get_ext_fullpath(extension.name)).parent
                output_directory.mkdir(parents=True, exist_ok=True)
            extension.sources = [source]
        super().run()

    def build_extension(self, extension: Extension) -> None:
        extension.extra_compile_args = get_compiler_flags(
            self.compiler.compiler_type, extension.name
        )
        super().build_extension(extension)


if __name__ == "__main__":
    setup(
        ext_modules=[make_extension(SHARED_RUNTIME_MODULE), *find_kernels(), *list_avx2_kernels()],
        cmdclass={"build_ext": BuildKernels},
        options={"bdist_wheel": {"py_limited_api": USE_STABLE_ABI and "cp311"}},
    )

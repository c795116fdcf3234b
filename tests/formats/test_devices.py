"""Output formats for embedded devices: raw indices and C headers."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CAT,
    LOGO,
    make_indexed_pixels,
    make_photo,
    requires_program,
    run_expecting_error,
    run_kmq,
    write_file,
)

import kmq


@pytest.mark.parametrize(
    ("color_count", "bits_per_index"),
    [(1, 1), (2, 1), (3, 2), (4, 2), (7, 4), (16, 4), (17, 8), (256, 8)],
)
@pytest.mark.parametrize("width", [1, 8, 13])
def test_raw_rows_are_packed_msb_first_and_padded(color_count, bits_per_index, width):
    palette = make_indexed_pixels(0, color_count, (1, color_count))[0]
    result = kmq.compress(make_photo()[:5, :width], palette=palette, format="raw")
    rows = ["".join(f"{index:0{bits_per_index}b}" for index in row) for row in result.indices]
    padded = "".join(row + "0" * (-len(row) % 8) for row in rows)
    assert result.to_bytes() == int(padded, 2).to_bytes(len(padded) // 8)


@pytest.mark.parametrize("options", [[], ["--shared"], ["--palette", "#000", "-k", 4]])
def test_raw_format_requires_fully_fixed_palette(tmp_cwd, options):
    assert "--palette" in run_expecting_error("compress", CAT, "-o", "cat.bin", *options, code=2)


@requires_program("gcc")
@requires_program("g++")
@pytest.mark.parametrize("compiler", [["gcc", "-xc", "-std=c89"], ["g++", "-xc++"]])
def test_c_headers_compile_together_with_any_file_names(tmp_cwd, compiler):
    names = ["cat", "8 ball", "int", "size", "__", "a*", "é", "猫", "犬", "x\n#error ??"]
    for index, name in enumerate(names):
        write_file(f"in/{name}.png", make_photo(index, 21))
    run_kmq("compress", "in", "-o", "out", "--format", "c", "--palette", "#000,#fff,#c00")
    for index, name in enumerate(names):
        Path(f"out/{name}.h").rename(f"{index}.h")
    includes = "".join(f'#include "{index}.h"\n' for index in [0, *range(len(names))])
    Path("main.c").write_text(
        f"#include <stdint.h>\n#include <stdio.h>\n{includes}int main(void) {{\n"
        'printf("%d %d %d %d %d ", KMQ_CAT_WIDTH, KMQ_CAT_HEIGHT, KMQ_CAT_COLORS, KMQ_CAT_BITS,\n'
        "KMQ_CAT_STRIDE); fwrite(kmq_cat_palette, 1, sizeof kmq_cat_palette, stdout);\n"
        "fwrite(kmq_cat_data, 1, sizeof kmq_cat_data, stdout); return 0; }\n"
    )
    subprocess.run([*compiler, "-Wall", "-Wextra", "-pedantic", "-Werror", "main.c"], check=True)
    result = kmq.compress(make_photo(0, 21), palette="#000,#fff,#c00", format="raw")
    stdout = subprocess.check_output("./a.out")
    assert stdout == b"21 21 3 2 6 " + result.palette.tobytes() + result.to_bytes()


def test_c_header_is_identical_from_cli_api_and_decompress(tmp_cwd):
    run_kmq("compress", LOGO, "-o", "logo.h")
    result = kmq.compress(LOGO, format="c")
    Path("api").mkdir()
    result.save("api/logo.h")
    result.save("logo.kmq")
    run_kmq("decompress", "logo.kmq", "-o", "back/", "--format", "c")
    header = Path("logo.h").read_text()
    assert header == Path("api/logo.h").read_text() == Path("back/logo.h").read_text()
    assert "kmq_logo_palette[{}][{}]".format(*np.shape(result.palette)) in header

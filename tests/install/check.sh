#!/usr/bin/env bash
# Installs a build, moves the install, and uses it as a stranger would.
set -euo pipefail
build=$1
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

fail() {
    echo "install: $*" >&2
    exit 1
}

cmake --install "$build" --prefix "$scratch/first" >/dev/null
mv first prefix
prefix=$scratch/prefix
libraries=$(dirname "$(find "$prefix" -name libkmint.a)")
export PKG_CONFIG_PATH=$libraries/pkgconfig
"$prefix/bin/kmint" plan "$root/cache/demo.json" >/dev/null

# Both libraries define exactly the functions that the header declares.
sed -n 's/^KMINT_API .*[ *]\(kmint_[a-z0-9_]*\)(.*/\1/p' "$prefix/include/kmint.h" | sort >declared
[[ -s declared ]] || fail "no declaration was found in kmint.h"
nm --dynamic --defined-only "$libraries/libkmint.so" | awk 'NF == 3 { print $3 }' | sort | diff declared -
nm --extern-only --defined-only "$libraries/libkmint.a" | awk 'NF == 3 { print $3 }' | sort | diff declared -
! readelf --dynamic "$libraries/libkmint.so" | grep -E 'NEEDED.*(cuda|nvrtc|cublas|hip)' ||
    fail "libkmint.so links a vendor's library"

# The header is strict C11 and C++, and pkg-config's flags link either library.
cat >probe.c <<'EOF'
#include <kmint.h>
int main(void) {
    kmint_context *context;
    if (kmint_create(NULL, &context) != KMINT_OK)
        return 1;
    kmint_destroy(context);
    return kmint_transposed(kmint_matrix(NULL, KMINT_F32, 2, 3)).shape[0] != 3;
}
EOF
strict=(-Wall -Wextra -Wpedantic -Wconversion -Werror)
read -ra flags < <(pkg-config --cflags --libs kmint)
cc -std=c11 "${strict[@]}" probe.c "${flags[@]}" -o from_c
c++ -std=c++11 "${strict[@]}" -x c++ probe.c "${flags[@]}" -o from_cpp
read -ra flags < <(pkg-config --static --cflags --libs kmint)
cc -std=c11 probe.c "${flags[@]/#-lkmint/-l:libkmint.a}" -o from_archive
LD_LIBRARY_PATH=$libraries ./from_c
LD_LIBRARY_PATH=$libraries ./from_cpp
./from_archive

# The example builds through find_package. scripts/setup gets its CUDA runtime from pip if there is no toolkit.
cuda=$(find "$root/.venv/lib" -path '*/nvidia/*/include/cuda_runtime_api.h' -print -quit)
cmake -S "$root/docs/example" -B example -G Ninja --log-level=WARNING -DCMAKE_C_FLAGS="${strict[*]}" \
    -DCMAKE_PREFIX_PATH="$prefix;${CUDA_HOME:-};${cuda%/include/*}" >/dev/null
cmake --build example -- --quiet
for program in linear linear_static; do
    if output=$("example/$program" 2>&1); then
        [[ $output == *"best: 7 107 207" ]] || fail "$program printed: $output"
    elif [[ ${KMINT_REQUIRE_GPU:-0} == 0 && $output == *"CUDA: "*@(driver|device)* ]]; then
        echo "[SKIP] $program was built, but needs an NVIDIA GPU to run"
    else
        fail "$program printed: $output"
    fi
done
echo "The install works through pkg-config and find_package, from C and C++, shared and static."

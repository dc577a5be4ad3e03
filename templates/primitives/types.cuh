// Integer and element types. Templates get no standard header.
#pragma once

// Declares a macro that the recipe must define. `#if` would silently read a missing one as 0.
#define KM_CONSTANT(name) static_assert(sizeof(name) > 0)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// The values of kmint_dtype.
enum { F32 = 1, F16, BF16, E4M3, E5M2, E4M3FNUZ, E5M2FNUZ };

template <int DTYPE> struct element_of { using type = u8; };
template <> struct element_of<F32> { using type = u32; };
template <> struct element_of<F16> { using type = u16; };
template <> struct element_of<BF16> { using type = u16; };

// The bits of one element.
template <int DTYPE> using element = typename element_of<DTYPE>::type;

// One 16-byte access.
struct alignas(16) Packet {
    u32 word[4];
};

// A run of adjacent elements in registers, and its loads and stores.
#pragma once

KM_CONSTANT(RUN); // the columns in a run

template <int TYPE> struct alignas(RUN * sizeof(element<TYPE>) < 16 ? RUN * sizeof(element<TYPE>) : 16) Run {
    static constexpr int BITS = 8 * sizeof(element<TYPE>), PER_WORD = 32 / BITS;
    u32 word[RUN / PER_WORD];

    KM_METHOD element<TYPE> bits(int i) const {
        return element<TYPE>(word[i / PER_WORD] >> i % PER_WORD * BITS);
    }

    KM_METHOD float operator[](int i) const {
        return widen<TYPE>(bits(i));
    }
};

// The run whose element i is value(i), rounded to F32, F16 or BF16.
template <int TYPE, typename Value> KM_DEVICE Run<TYPE> rounded_run(Value value) {
    Run<TYPE> run;
#pragma unroll
    for (int i = 0; i < RUN / Run<TYPE>::PER_WORD; i++) {
        if constexpr (TYPE == F32)
            run.word[i] = float_bits(value(i));
        else
            run.word[i] = narrow_pair<TYPE>(value(2 * i), value(2 * i + 1));
    }
    return run;
}

// One row of an operand. With WHOLE_RUNS, every run is aligned and lies wholly inside or outside the row. An
// operand that is not present reads as zeros.
template <int TYPE, bool WHOLE_RUNS> struct Row {
    u8 *start;
    i64 stride; // in bytes
    u32 length; // columns from here on read as zero, and are not written
    bool present;

    KM_METHOD Run<TYPE> *run_at(u32 column) const {
        return reinterpret_cast<Run<TYPE> *>(start + u64(column) * sizeof(element<TYPE>));
    }

    KM_METHOD element<TYPE> *element_at(u32 column) const {
        return reinterpret_cast<element<TYPE> *>(start + column * stride);
    }

    KM_METHOD bool is_vectorized(u32 column) const {
        const bool aligned = stride == sizeof(element<TYPE>) && u64(start) % alignof(Run<TYPE>) == 0;
        return present && (WHOLE_RUNS ? column < length : aligned && column + RUN <= length);
    }

    // Where a row is known to end within COUNT columns, no instruction is spent on the rest of the run.
    template <int COUNT = RUN> KM_METHOD Run<TYPE> load(u32 column) const {
        Run<TYPE> run = {};
        if (COUNT == RUN && is_vectorized(column)) {
            run = *run_at(column);
        } else if (!WHOLE_RUNS && present) {
            const u8 *from = reinterpret_cast<const u8 *>(element_at(column));
            const int left = int(length - column);
#pragma unroll
            for (int i = 0; i < COUNT; i++, from += stride) {
                const u32 bits = i < left ? *reinterpret_cast<const element<TYPE> *>(from) : 0;
                run.word[i / run.PER_WORD] |= bits << i % run.PER_WORD * run.BITS;
            }
        }
        return run;
    }

    // `load`, for kernels that often meet contiguous rows which are not aligned. Away from the row's ends, it
    // reads the packets that cover the run and shifts them into place, in place of a load for each element.
    KM_METHOD Run<TYPE> load_by_packets(u32 column) const {
        constexpr u32 WORDS = sizeof(Run<TYPE>) / 4, PER_PACKET = sizeof(Packet) / sizeof(element<TYPE>);
        const u32 skew = fresh(u32(u64(start))) % sizeof(Packet);
        if (stride != sizeof(element<TYPE>) || skew == 0 || column == 0 || column + RUN + PER_PACKET > length)
            return load(column);
        const Packet *packets =
            reinterpret_cast<const Packet *>(reinterpret_cast<u8 *>(run_at(column)) - skew);
        u32 word[WORDS + 4];
#pragma unroll
        for (u32 i = 0; i < WORDS + 4; i += 4) {
            const Packet packet = packets[i / 4];
#pragma unroll
            for (u32 j = 0; j < 4; j++)
                word[i + j] = packet.word[j];
        }
        // Every index is a constant, which keeps the words in registers.
#pragma unroll
        for (u32 by = 2; by > 0; by--) {
#pragma unroll
            for (u32 i = 0; i < WORDS + by; i++) {
                const u32 near = word[i], far = word[i + by];
                word[i] = skew & (4 * by) ? far : near;
            }
        }
        Run<TYPE> run;
#pragma unroll
        for (u32 i = 0; i < WORDS; i++)
            run.word[i] = TYPE != F32 && skew & 2 ? word[i] >> 16 | word[i + 1] << 16 : word[i];
        return run;
    }

    template <int COUNT = RUN> KM_METHOD void store(u32 column, const Run<TYPE> &run) const {
        if (COUNT == RUN && is_vectorized(column)) {
            *run_at(column) = run;
        } else if (!WHOLE_RUNS && present) {
            u8 *to = reinterpret_cast<u8 *>(element_at(column));
            const int left = int(length - column);
#pragma unroll
            for (int i = 0; i < COUNT; i++, to += stride)
                if (i < left)
                    *reinterpret_cast<element<TYPE> *>(to) = run.bits(i);
        }
    }
};

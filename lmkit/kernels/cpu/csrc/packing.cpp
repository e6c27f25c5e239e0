// Brings a weight into the layout of weights.h, and back.
#include "threads.h"
#include "weights.h"

namespace {

struct Source {
    const float* numbers;
    Index output_stride, input_stride;
};

// Fills (depth, PANEL) from the source's corner of `outputs` by `inputs`.
void gather(Source from, Index outputs, Index inputs, Index depth, float* chunk) {
    if (outputs < PANEL || inputs < depth) std::fill_n(chunk, depth * PANEL, 0.f);
    if (from.output_stride == 1) {
        for (Index input = 0; input < inputs; input++) {
            const float* column = from.numbers + input * from.input_stride;
            UNROLLED for (int n = 0; n < PANEL; n += LANES) {
                store(chunk + input * PANEL + n, load(column + n, outputs - n));
            }
        }
        return;
    }
    if (from.input_stride == 1) {
        return copy_transposed(from.numbers, from.output_stride, outputs, inputs, chunk, PANEL);
    }
    for (Index output = 0; output < outputs; output++) {
        const float* row = from.numbers + output * from.output_stride;
        UNROLLED for (Index input = 0; input < inputs; input++) {
            chunk[input * PANEL + output] = row[input * from.input_stride];
        }
    }
}

// It has been gathered in its place.
bool convert(const float*, Index, float*) { return true; }

bool convert(const float* chunk, Index depth, Half* to) {
    Ints changed{};
    for (Index n = 0; n < depth * PANEL; n += LANES) {
        store(to + n, load(chunk + n));
        changed |= (Ints)load(to + n) != (Ints)load(chunk + n);
    }
    return !any(changed);
}

bool convert(const float* chunk, Index depth, Bf16* to) {
    for (Index input = 0; input < depth; input += 2) {
        for (Index n = input * PANEL, lane = 0; lane < PANEL; lane += LANES) {
            store((float*)(to + n) + lane, paired(load(chunk + n + lane), load(chunk + n + PANEL + lane)));
        }
    }
    return true;
}

bool convert(const float* chunk, Index depth, int8_t* to) {
    float* scales = (float*)(to + depth * PANEL);
    for (int lane = 0; lane < PANEL; lane += LANES) {
        Floats largest = all(1e-30f), total{};
        for (Index input = 0; input < depth; input++) {
            Floats weights = load(chunk + input * PANEL + lane);
            largest = larger(largest, larger(weights, -weights));
            total += weights;
        }
        Floats factor = float(WEIGHT_LEVELS) / largest;
        Ints levels_total{};
        for (Index input = 0; input < depth; input += 4) {
            Ints four{};
            UNROLLED for (int n = 0; n < 4; n++) {
                Ints levels = nearest(load(chunk + (input + n) * PANEL + lane) * factor);
                four |= (levels & 255) << 8 * n;
                levels_total += levels;
            }
            write_lanes((int32_t*)(to + input * PANEL) + lane, four, LANES);
        }
        // The total hands on any weight that is not a number.
        Floats scale = largest / float(WEIGHT_LEVELS) + total * 0;
        store(scales + lane, scale);
        store(scales + PANEL + lane, as_floats(levels_total) * scale);
    }
    return true;
}

template <class Number>
bool pack_chunks(Layout<Number> layout, Source from, char* packed, int threads) {
    std::atomic<bool> is_exact = true;
    // Each thread has its own stretch of memory to touch for the first time.
    Index panels = layout.panels(), tasks = std::min<Index>(panels, threads);
    in_threads(tasks, threads, [&](Index task) {
        alignas(CACHE_LINE) float chunk[Layout<Number>::DEPTH * PANEL];
        for (Index panel = panels * task / tasks; panel < panels * (task + 1) / tasks; panel++) {
            for (Index input = 0; input < layout.inputs && is_exact; input += layout.DEPTH) {
                Index output = panel * PANEL, depth = layout.depth(input);
                Source corner = from;
                corner.numbers += output * from.output_stride + input * from.input_stride;
                auto place = (Number*)(packed + layout.offset(input, panel));
                float* gathered = std::is_same_v<Number, float> ? (float*)place : chunk;
                gather(corner, std::min<Index>(PANEL, layout.outputs - output),
                       std::min(depth, layout.inputs - input), depth, gathered);
                if (!convert(gathered, depth, place)) is_exact = false;
            }
        }
    });
    return is_exact;
}

}  // namespace

EXPORT Index packed_bytes(Format format, Index outputs, Index inputs) {
    return with_layout(format, outputs, inputs, [](auto layout) { return layout.bytes(); });
}

// Gives up, and returns 0, at the first weight that fp16 does not hold exactly.
EXPORT Index pack(char* packed, Format format, Index outputs, Index inputs, const float* weight,
                  Index output_stride, Index input_stride, Index threads) {
    return with_layout(format, outputs, inputs, [&](auto layout) {
        return pack_chunks(layout, {weight, output_stride, input_stride}, packed, threads);
    });
}

// Writes the weights of `count` outputs. Returns 0 if there is no such output.
EXPORT Index unpack(const char* packed, Format format, Index outputs, Index inputs, const Index* wanted,
                    Index count, float* rows) {
    auto copy = [&](auto number) {
        Layout<decltype(number)> layout{outputs, inputs};
        for (Index row = 0; row < count; row++) {
            if (wanted[row] < 0 || wanted[row] >= outputs) return false;
            for (Index first = 0; first < inputs; first += layout.DEPTH) {
                auto chunk = (decltype(&number))(packed + layout.offset(first, wanted[row] / PANEL));
                Index depth = std::min(layout.DEPTH, inputs - first);
                decltype(number) column[layout.DEPTH];
                for (Index n = 0; n < depth; n++) column[n] = chunk[n * PANEL + wanted[row] % PANEL];
                for (Index n = 0; n < depth; n += LANES) {
                    store(rows + row * inputs + first + n, load(column + n, depth - n), depth - n);
                }
            }
        }
        return true;
    };
    return format == FP32 ? copy(float()) : format == FP16 && copy(Half());
}

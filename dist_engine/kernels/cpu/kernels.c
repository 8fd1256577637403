/* The CPU's bfloat16 kernels. library.py builds this file and lists its signatures. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uint16_t bf16;
typedef uint32_t words __attribute__((vector_size(32), aligned(2), may_alias));
typedef float floats __attribute__((vector_size(32), aligned(4), may_alias));

static inline float to_float(bf16 x) {
    union { uint32_t bits; float value; } both = {(uint32_t)x << 16};
    return both.value;
}

/* Rounds to the nearest, and a tie to even. */
static inline bf16 to_bf16(float x) {
    union { float value; uint32_t bits; } both = {x};
    return x != x ? 0x7FC0 : (both.bits + 0x7FFF + (both.bits >> 16 & 1)) >> 16;
}

/* What an RMSNorm multiplies column `k` by, or 1 with no `weight`. Its weights are bfloat16 or float32. */
static inline float norm_factor(const void *weight, int64_t itemsize, int64_t k, float inverse_rms) {
    if (!weight) return 1;
    return inverse_rms * (itemsize == 4 ? ((const float *)weight)[k] : to_float(((const bf16 *)weight)[k]));
}

/* A core reads several streams that lie far apart in two thirds of the time that it needs for one. */
enum { STREAMS = 4 };

/* A word holds two weights, so each 16 inputs lie as their 8 even ones and then their 8 odd ones. */
static inline int64_t input_position(int64_t k) {
    return (k & ~15) + k % 2 * 8 + k % 16 / 2;
}

/* Multiplies one token, laid out by `input_position`, by one row of weights for each stream. */
static inline void dot_streams(const bf16 *weight, const int64_t rows[STREAMS], const float *x, float *out,
                               int64_t columns) {
    floats sums[STREAMS][2] = {0};
    for (int64_t k = 0; k < columns; k += 32)
        for (int stream = 0; stream < STREAMS; stream++) {
            const bf16 *line = weight + rows[stream] * columns + k;
            __builtin_prefetch(line + 256);
            for (int half = 0; half < 32; half += 16) {
                words pairs = *(const words *)(line + half);
                sums[stream][0] += (floats)(pairs << 16) * *(const floats *)(x + k + half);
                sums[stream][1] += (floats)(pairs & 0xFFFF0000u) * *(const floats *)(x + k + half + 8);
            }
        }
    for (int stream = 0; stream < STREAMS; stream++) {
        floats sum = sums[stream][0] + sums[stream][1];
        out[stream] = ((sum[0] + sum[4]) + (sum[2] + sum[6])) + ((sum[1] + sum[5]) + (sum[3] + sum[7]));
    }
}

/* With `norm_weight`, `update` is added to `x` in place and the sum is normalised. `gated` applies SiLU. */
void gemv(const bf16 *weight, const bf16 *bias, bf16 *x, const bf16 *update, const void *norm_weight, bf16 *out,
          int64_t tokens, int64_t width, int64_t columns, int64_t gated, int64_t threads, int64_t norm_itemsize,
          double eps, double scale) {
    float *inputs = malloc(tokens * columns * sizeof(float));
    for (int64_t t = 0; t < tokens; t++) {
        bf16 *token = x + t * columns;
        float squares = 0;
        for (int64_t k = 0; k < columns; k++) {
            if (update) token[k] = to_bf16(to_float(token[k]) + (float)scale * to_float(update[t * columns + k]));
            squares += to_float(token[k]) * to_float(token[k]);
        }
        float inverse_rms = 1 / sqrtf(squares / columns + eps);
        for (int64_t k = 0; k < columns; k++) {
            float factor = norm_factor(norm_weight, norm_itemsize, k, inverse_rms);
            inputs[t * columns + input_position(k)] = to_float(token[k]) * factor;
        }
    }
    /* If `gated`, the first half of the streams are gate rows, and the second half their up rows. */
    int64_t outputs = gated ? STREAMS / 2 : STREAMS;
    int64_t rows_per_stream = (width + outputs - 1) / outputs;
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t n = 0; n < rows_per_stream; n++) {
        int64_t rows[STREAMS];
        for (int i = 0; i < outputs; i++) {
            rows[i] = n + i * rows_per_stream < width ? n + i * rows_per_stream : n;
            if (gated) rows[outputs + i] = width + rows[i];
        }
        for (int64_t t = 0; t < tokens; t++) {
            float y[STREAMS];
            dot_streams(weight, rows, inputs + t * columns, y, columns);
            for (int i = 0; bias && i < STREAMS; i++) y[i] += to_float(bias[rows[i]]);
            for (int i = 0; i < outputs; i++)
                out[t * width + rows[i]] = to_bf16(gated ? y[i] / (1 + expf(-y[i])) * y[outputs + i] : y[i]);
        }
    }
    free(inputs);
}

/* Normalises and rotates one token's heads. */
static void rotate(const bf16 *x, const void *norm_weight, const float *cos_sin, bf16 *out, int64_t heads, int64_t dim,
                   int64_t norm_itemsize, double eps) {
    int64_t half = dim / 2;
    for (int64_t head = 0; head < heads; head++, x += dim, out += dim) {
        float squares = 0;
        for (int64_t k = 0; norm_weight && k < dim; k++) squares += to_float(x[k]) * to_float(x[k]);
        float inverse_rms = 1 / sqrtf(squares / dim + eps);
        for (int64_t k = 0; k < half; k++) {
            float a = to_float(x[k]) * norm_factor(norm_weight, norm_itemsize, k, inverse_rms);
            float b = to_float(x[half + k]) * norm_factor(norm_weight, norm_itemsize, half + k, inverse_rms);
            out[k] = to_bf16(a * cos_sin[k] - b * cos_sin[half + k]);
            out[half + k] = to_bf16(b * cos_sin[k] + a * cos_sin[half + k]);
        }
    }
}

/* For whole heads that rotate by halves. The rows of `q`, `k` and `v` are `stride` apart. */
void rotate_and_cache(const bf16 *q, const bf16 *k, const bf16 *v, bf16 *out, bf16 *keys, bf16 *values,
                      const int32_t *positions, const int32_t *slots, const float *table, const void *q_norm,
                      const void *k_norm, int64_t tokens, int64_t stride, int64_t heads, int64_t kv_heads, int64_t dim,
                      int64_t norm_itemsize, double eps) {
    for (int64_t t = 0; t < tokens; t++) {
        const float *cos_sin = table + positions[t] * dim;
        rotate(q + t * stride, q_norm, cos_sin, out + t * heads * dim, heads, dim, norm_itemsize, eps);
        if (slots[t] < 0) continue;
        rotate(k + t * stride, k_norm, cos_sin, keys + slots[t] * kv_heads * dim, kv_heads, dim, norm_itemsize, eps);
        memcpy(values + slots[t] * kv_heads * dim, v + t * stride, kv_heads * dim * sizeof(bf16));
    }
}
